import pytest


def slow_ones(*values):
    """Returns parameters that are marked slow."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
