"""The private parts of torchmetrics."""

from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


def batch_value(metric: Metric) -> Any:
    """Returns what the metric's last `forward` returned, or None."""
    return metric._forward_cache


def metric_state(metric: Metric) -> dict[str, Any]:
    """Returns the metric's states, and how often it was updated."""
    return {**metric.metric_state, "_update_count": metric._update_count}


def load_metric_state(metric: Metric, states: list[dict[str, Any]]) -> bool:
    """Loads the states of one rank or of several, which are merged as a sync would merge them.

    Returns False if a state has no reduction, so that only the first rank's could be taken.
    """
    updated = [state for state in states if state.get("_update_count", 1)]
    states = updated or states[:1]
    metric._update_count = sum(state.get("_update_count", 1) for state in states)
    is_complete = True
    for name, reduce in metric._reductions.items():
        parts = [state[name] for state in states if name in state]
        if not parts:
            continue
        if len(parts) == 1:
            merged = parts[0]
        elif isinstance(parts[0], list):
            merged = [item for part in parts for item in part]
        elif reduce is dim_zero_cat:
            merged = dim_zero_cat(parts)
        elif callable(reduce):
            merged = reduce(torch.stack(parts))
        else:
            merged = parts[0]
            is_complete = False
        setattr(metric, name, merged)
    return is_complete
