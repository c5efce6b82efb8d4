"""The backbone interface, the table of SGFNet's backbones, and the ImageNet ResNets."""
