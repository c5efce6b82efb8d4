"""Backbones other than SFFNet's. Each maps images to the feature maps C2 to C5."""
