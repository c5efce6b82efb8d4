"""Neural network operators, and the choice of their implementation for each platform.

The modules here define the operators. Each definition has a reference implementation on stock JAX, and dispatches
through `backend.get_implementation`. The implementations that are tuned for XLA's CPU backend are in `cpu`.
"""
