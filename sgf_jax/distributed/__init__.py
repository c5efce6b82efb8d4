"""The device mesh, and communication between hosts."""
