"""The private parts of Lightning that concern data loaders."""

from typing import Any

from pytorch_lightning.overrides.distributed import _IndexBatchSamplerWrapper
from pytorch_lightning.utilities.combined_loader import CombinedLoader


def combination_mode(loader: CombinedLoader) -> str:
    """Returns the `mode` that a CombinedLoader was made with."""
    return loader._mode


def batch_sampler_that_saw(batch_indices: list[list[Any]], batch_sampler: Any) -> Any:
    """Returns a batch sampler in which Lightning finds those indices for a prediction writer."""
    wrapper = _IndexBatchSamplerWrapper.__new__(_IndexBatchSamplerWrapper)
    vars(wrapper).update(getattr(batch_sampler, "__dict__", {}))
    wrapper._batch_sampler = batch_sampler
    wrapper._iterator = None
    wrapper.seen_batch_indices = batch_indices
    return wrapper
