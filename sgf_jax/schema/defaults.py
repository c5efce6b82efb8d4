"""Defaults and choices that the command's flags share with the library. This module imports nothing slow."""

from typing import Literal

DEFAULT_THRESHOLD = 0.25  # the minimum score that prediction shows
SUBMISSION_THRESHOLD = 0.001  # the minimum score in result files that are meant to be scored

Protocol = Literal["coco", "coco-uncapped", "visdrone", "uavdt", "dota"]  # of scoring
Format = Literal["visdrone", "dota", "coco", "yolo", "yolo-labels", "csv"]  # of result files
Target = Literal["pytorch", "onnx", "authors"]  # of an export
