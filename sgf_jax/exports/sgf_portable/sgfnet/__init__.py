"""SGFNet in PyTorch. Equation and table numbers are those of its paper."""
