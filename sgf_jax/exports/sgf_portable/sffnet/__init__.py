"""SFFNet in PyTorch. Equation, section and figure numbers are those of its paper."""
