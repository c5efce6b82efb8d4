"""Evaluation protocols (COCO, VisDrone, UAVDT and DOTA) and error analysis. None of it imports JAX."""
