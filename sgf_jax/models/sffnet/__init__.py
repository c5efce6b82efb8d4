"""SFFNet and its YOLOv10 baseline, with a file for each module that the paper names."""
