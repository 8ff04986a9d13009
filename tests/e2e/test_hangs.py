"""What a hang leaves in the run folder, and whom its message blames. Gloo stands in for NCCL."""

import pickle
import socket

import pytest
import torch

from tests.launch.helpers import free_port
from tests.oracle import arguments, layout

HOST = socket.gethostname()
recorded_by_gloo = pytest.mark.skipif(torch.__version__ < "2.9", reason="Gloo has no flight recorder yet")


def hang(app, model, shape, **options):
    run = app.train(*arguments(model=model), *layout(shape), "trainer.hang_timeout=2", expect=1, **options)
    [folder] = (run.path / "logs").glob("hang-*")
    assert f"See {folder} for each rank's stack" in run.result["error"]
    return run.result["error"], folder


@recorded_by_gloo
def test_no_host_is_blamed_for_a_dead_link(app):
    error, folder = hang(app, "hanging.BehindADeadLink", "2x1")
    assert error.startswith("the job is stuck after step 2")
    assert "All ranks have called gloo:all_reduce of [3]" in error
    assert HOST not in error.partition("See ")[0]
    assert "the flight recorder's dumps" in error
    for rank in 0, 1:
        last = pickle.loads((folder / f"gloo_trace_rank_{rank}").read_bytes())["entries"][-1]
        assert (last["input_sizes"], last["retired"]) == ([[3]], False)
        assert "hanging.py" in (folder / f"rank-{rank}.txt").read_text()


@recorded_by_gloo
def test_the_ranks_that_have_not_called_a_collective_are_named(app):
    error, _ = hang(app, "hanging.AloneInACollective", "2")
    assert f"rank 0 on {HOST} is stuck in training_step" in error
    assert f"gloo:all_reduce of [3], which has not been called by rank 1 on {HOST}." in error


def test_nccls_report_and_warnings_are_kept(app):
    env = {"NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}"}
    error, folder = hang(app, "hanging.WithNcclsReport", "1", env=env)
    assert "NCCL's own report" in error
    assert (folder / "nccl-report-0.txt").read_text() == "the answer to verbose status\n"
    assert "NCCL WARN planted" in (folder.parent / "rank-0.log").read_text()
