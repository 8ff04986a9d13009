"""Imports what the ranks need once, in the agent that they are started from."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from trainer_app.protocol import forking


@contextmanager
def preloading() -> Iterator[None]:
    """Surrounds the late import of an entry function, which brings in torch.

    What the block creates is frozen, so the garbage collector never writes to it, and it stays in
    memory pages that the ranks share. The variables are read when torch is imported.
    """
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if not forking.is_allowed():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
