"""The settings of an export, which are the parsed content of export.json.

This package reads these keys:

- `config.network`: the name of the network, which selects the PyTorch class.
- `network`: the resolved architecture, such as channel counts and ablation switches.
- `classes`: the class names.
- `cameras`: the input modalities in order, which are `rgb`, `infrared` or both.
- `takes_one_camera`: whether a network with two modalities was also trained on each one alone.
- `rotated`: whether boxes are (cx, cy, width, height, angle) rather than (x1, y1, x2, y2).
- `candidates`: the number of boxes per image that the network returns.
- `alignment`: the `homography` from infrared to RGB pixels, the reference modality (`frame`) and the image `sizes`
  that the homography holds for. It is null if the images are already aligned.
- `preprocessing`, `tiling`, `nms` and `box_voting`: the parameters of those steps. The last two are null if unused.
"""

from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]  # export.json, or one of its sections

SETTINGS_FILE = "export.json"
MAX_STRIDE = 32  # of both networks, so an input's height and width are multiples of it
