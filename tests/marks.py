"""Marks for parametrized tests."""

import pytest


def mark_slow(values, *, except_for):
    """Returns `values` as parameters that only `make test-slow` runs, apart from those in `except_for`."""
    return [value if value in except_for else pytest.param(value, marks=pytest.mark.slow) for value in values]
