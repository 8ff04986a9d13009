"""What the GPU tests run on: CUDA, or the CPU when `scripts/gpu --rehearse` sets GPU_REHEARSAL.

Mark a test `gpu`, or `gpu(devices=2)`, and tests/conftest.py skips it where there are too few.
"""

import os

import pytest

REHEARSAL = os.environ.get("GPU_REHEARSAL") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
BACKEND = "gloo" if REHEARSAL else "nccl"
ON_GPU = f"trainer.accelerator={DEVICE}"


def end_rehearsal(what):
    """Skips the rest of a test in a rehearsal. Call it as late as possible."""
    if REHEARSAL:
        pytest.skip(f"rehearsed up to {what}, which needs a GPU")
