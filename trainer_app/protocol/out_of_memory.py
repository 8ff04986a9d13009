"""Tells whether an exception means that a smaller microbatch might fit.

It goes by names and texts, because a loader worker's error arrives rebuilt, because most GPU
libraries raise a plain RuntimeError, and because this package does not import torch.
"""

import re
import traceback
from collections.abc import Iterator

_OUT_OF_MEMORY = re.compile(
    r"""
    OutOfMemoryError | ^MemoryError | std::bad_alloc
    | can't\ allocate\ memory                            # torch on the CPU
    | \b(CUDA|HIP|MPS|XPU)\b .* out\ of\ memory          # their runtimes and drivers, and Triton
    | (cuda|hip)ErrorMemoryAllocation | hipErrorOutOfMemory
    | _OUT_OF_(DEVICE_)?MEMORY                           # CUDA's driver, NVRTC and Level Zero
    | (?<!HOST)_ALLOC(ATION)?_FAILED                     # cuBLAS, cuDNN, cuFFT and their kin
    | miopenStatusAllocFailed | rocblas_status_memory_error
    | cannot\ allocate\ memory\ on\ GPU                  # MAGMA
    | (Cuda|HIP)\ failure\ (2\b|'out\ of\ memory')       # NCCL and RCCL
    | Failed\ to\ CUDA\ [cm]alloc                        # NCCL
    """,
    re.VERBOSE,
)
# Only torch's allocator of device memory says this.
_SURELY_THE_DEVICE = re.compile(r"Tried to allocate")
_PINNING = re.compile(
    r"pin[_ ]memory|(cuda|hip)Host(Alloc|Malloc|Register)|Failed to CUDA host alloc"
)
_PINNING_CALL = re.compile(r"\bpin_memory\s*(\(|=\s*(?!\s|False))|\bhost_bytes\(")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the exception, or one that led to it, says that memory ran out.

    A failure to pin the host's memory does not count, though CUDA words it in the same way.
    """
    for each in _chain(error):
        text = f"{type(each).__name__}: {each}"
        if _OUT_OF_MEMORY.search(text):
            return bool(_SURELY_THE_DEVICE.search(text)) or not _was_pinning(each, text)
    return False


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields the exception, and then those that it wraps or that were being handled."""
    waiting: list[object] = [error]
    seen = set()
    while waiting:
        each = waiting.pop(0)
        if not isinstance(each, BaseException) or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        waiting.append(each.__cause__)
        waiting.append(getattr(each, "inner_exception", None))  # of torch.compile
        if not each.__suppress_context__:
            waiting.append(each.__context__)
        if type(each).__name__ == "ExceptionGroup":  # Python 3.10 has no such class.
            waiting.extend(each.args[1])


def _was_pinning(error: BaseException, text: str) -> bool:
    """Returns whether the error's text, or a line that it has passed through, pins memory."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
    return bool(_PINNING.search(text)) or any(map(_PINNING_CALL.search, lines))
