"""Pinned memory, memory errors and sparse gradients on a real GPU."""

import pytest
import torch

from tests.gpu.target import DEVICE, ON_GPU, REHEARSAL, end_rehearsal
from tests.oracle import arguments
from trainer_app.distributed.device import CudaDevice, Device
from trainer_app.protocol.out_of_memory import is_out_of_memory
from trainer_app.training.checkpoint import snapshot

pytestmark = pytest.mark.gpu


def copy_and_save():
    state = [torch.rand(300, 300, device=DEVICE) for _ in range(60)] + [torch.arange(9, device=DEVICE)]
    copy = snapshot.Copier(Device() if REHEARSAL else CudaDevice(0)).copy({"state": state})["state"]
    torch.save(copy, "copy.pt")
    torch.testing.assert_close(torch.load("copy.pt"), state, rtol=0, atol=0, check_device=False)
    print("pinned", sum(tensor.is_pinned() for tensor in copy) > 50)


def test_the_copy_for_a_save_is_pinned_and_whole(app):
    said = app.call(copy_and_save).wait().out
    end_rehearsal("pinning")
    assert "pinned True" in said


def allocate_too_much():
    try:
        torch.empty(2**58, dtype=torch.uint8, device=DEVICE)
    except RuntimeError as error:
        print("device", is_out_of_memory(error))
    try:
        torch.empty(2**58, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:
        print("pinned", is_out_of_memory(error))


def test_a_failure_to_pin_is_not_the_gpu_running_out(app):
    said = app.call(allocate_too_much).wait().out
    assert "device True" in said
    end_rehearsal("pinning")
    assert "pinned False" in said


@pytest.mark.gpu(devices=2)
def test_sparse_gradients_on_nccl_are_refused(app):
    command = [*arguments(model="bucketed.Net", sparse=True), ON_GPU]
    app.train(*command, "trainer.devices=1")
    end_rehearsal("NCCL")
    assert "sparse=False" in app.refused(*command, "trainer.devices=2")
