"""Box geometry: conversions, IoU, non-maximum suppression and box voting.

`axis_aligned` and `rotated` are JAX code for the losses. The other modules are NumPy code that runs on the host.
"""
