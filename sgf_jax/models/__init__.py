"""The detection networks, their shared building blocks and the label assigner."""
