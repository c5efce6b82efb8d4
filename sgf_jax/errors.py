"""The exception for a user's mistake."""


class UserError(Exception):
    """A mistake in a file, a flag or a config. The message names its location and the remedy."""
