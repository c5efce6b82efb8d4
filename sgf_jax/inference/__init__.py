"""Runs a trained model: `Detector`, evaluation on a labeled split, and the reader and sinks of `sgf predict`."""
