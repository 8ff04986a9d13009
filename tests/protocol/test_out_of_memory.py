"""Which errors call for a smaller microbatch."""

import builtins

import pytest
import torch

from trainer_app.protocol.out_of_memory import is_out_of_memory

OUT_OF_MEMORY = [
    "Triton Error [CUDA]: out of memory",
    "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
    "CUDA driver error: out of memory",
    "CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    "CUDA ran out of memory outside PyTorch's allocator.",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 'out of memory'",
    "Last error:\nCuda failure 2",
    "Last error:\nFailed to CUDA calloc 10485760 bytes",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED",
    "CUSPARSE_STATUS_ALLOC_FAILED",
    "CURAND_STATUS_ALLOCATION_FAILED",
    "HIP error: out of memory",
    "HIPBLAS_STATUS_ALLOC_FAILED",
    "miopenStatusAllocFailed",
    "MPS backend out of memory (MPS allocated: 8.00 GB)",
    "XPU out of memory.",
    "UR backend failed. UR backend returns:39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.",
]
OTHERS = [
    "Cuda failure 209 'no kernel image is available for execution on the device'",
    "CUDA error: an illegal memory access was encountered",
    "out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED",
    "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
    "Caught RuntimeError in pin memory thread for device 0.\nRuntimeError: CUDA error: out of memory",
    "Cuda failure 2 'out of memory'\nFailed to CUDA host alloc 4096 bytes",
]


@pytest.mark.parametrize("text", OUT_OF_MEMORY + OTHERS)
def test_the_words_of_each_library(text):
    assert is_out_of_memory(RuntimeError(text)) == (text in OUT_OF_MEMORY)


def caught(function):
    try:
        function()
    except Exception as error:
        return error


def test_an_error_that_the_compiler_wraps():
    def backend(graph, inputs):
        raise MemoryError

    error = caught(lambda: torch.compile(lambda x: x + 3, backend=backend)(torch.ones(1)))
    assert type(error) is not MemoryError
    assert is_out_of_memory(error)


@pytest.mark.parametrize("link", ["__cause__", "__context__"])
def test_a_chain_is_followed_and_may_be_a_loop(link):
    outer, inner = ValueError("the layer failed"), ValueError("so did this")
    setattr(outer, link, inner)
    setattr(inner, link, outer)
    assert not is_out_of_memory(outer)
    setattr(inner, link, torch.OutOfMemoryError())
    assert is_out_of_memory(outer)


def test_an_error_that_was_raised_from_none_stands_alone():
    error = ValueError()
    error.__context__, error.__suppress_context__ = MemoryError(), True
    assert not is_out_of_memory(error)


@pytest.mark.skipif(not hasattr(builtins, "ExceptionGroup"), reason="needs Python 3.11")
def test_a_group_of_errors():
    assert is_out_of_memory(builtins.ExceptionGroup("two", [ValueError(), MemoryError()]))


class Failing:
    def __init__(self, text):
        self.text = text

    def pin_memory(self):
        raise RuntimeError(self.text)


def test_a_failure_to_pin_is_told_by_the_line_that_raised_it():
    assert not is_out_of_memory(caught(lambda: Failing("CUDA error: out of memory").pin_memory()))
    assert is_out_of_memory(caught(lambda: Failing("CUDA out of memory. Tried to allocate 2 GiB").pin_memory()))
