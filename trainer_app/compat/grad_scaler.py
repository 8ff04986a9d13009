"""The private part of torch's gradient scaler."""

from typing import Any


def handles_unscaling(optimizer: Any) -> bool:
    """Returns whether the scaler leaves unscaling to this optimizer, as it does to a fused one."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)
