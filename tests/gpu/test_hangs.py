"""A GPU that really hangs, and the real NCCL's settings, report and flight recorder."""

import pickle

import pytest
import torch

from tests.gpu.target import ON_GPU, end_rehearsal
from tests.launch.helpers import free_port
from tests.oracle import arguments, layout


def hang(app, model, shape, **options):
    task = [*arguments(model=model), ON_GPU, *layout(shape), "trainer.hang_timeout=3"]
    run = app.train(*task, expect=1, **options)
    [folder] = (run.path / "logs").glob("hang-*")
    assert f"See {folder}" in run.result["error"]
    return run.result["error"], folder


def check_nccls_records(folder, ranks):
    for rank in ranks:
        assert pickle.loads((folder / f"nccl_trace_rank_{rank}").read_bytes())["entries"]
    if torch.cuda.nccl.version() >= (2, 24):
        assert "Communicators" in (folder / "nccl-report-0.txt").read_text()


@pytest.mark.gpu(alone=True)
def test_a_hung_gpu_is_told_from_a_hung_host(app):
    # A job of one rank has no use for these, so it does not get them by default.
    env = {"TORCH_NCCL_TRACE_BUFFER_SIZE": 100, "NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}"}
    error, folder = hang(app, "hanging.OnAHungGpu", "1", env=env)
    end_rehearsal("the finding")
    assert "GPU" in error
    check_nccls_records(folder, [0])


@pytest.mark.gpu(devices=2, alone=True)
def test_no_other_host_is_blamed_for_a_hung_gpu(app):
    error, folder = hang(app, "hanging.OnAHungGpu", "2")
    end_rehearsal("the finding")
    assert error.startswith("the job is stuck") and "All ranks have called nccl:all_reduce of [3]" in error
    check_nccls_records(folder, [0, 1])


@pytest.mark.gpu(devices=2)
def test_a_rank_may_wait_in_nccl_for_a_slow_validation(app):
    task = arguments(model="hanging.WaitingForASlowValidation", epochs=1, val=2)
    assert app.train(*task, ON_GPU, *layout("2"), "trainer.hang_timeout=3").result["status"] == "finished"


@pytest.mark.gpu
def test_nccl_takes_the_interface_from_its_file(app):
    (app.cwd / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=lo,eth\nNCCL_DEBUG=INFO\n")
    env = {"NCCL_CONF_FILE": "nccl.conf", "NCCL_SOCKET_IFNAME": None, "NCCL_DEBUG": None}
    run = app.train(*arguments(model="hanging.Reducing", epochs=1), ON_GPU, env=env)
    end_rehearsal("NCCL's log")
    if torch.cuda.nccl.version() < (2, 23):
        pytest.skip("this NCCL does not read NCCL_CONF_FILE")
    assert "NCCL_SOCKET_IFNAME set by environment to lo,eth" in run.said
