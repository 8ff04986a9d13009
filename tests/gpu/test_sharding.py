"""trainer.strategy=fsdp on real GPUs: NCCL's collectives, FSDP2's streams, and CUDA's memory."""

import pytest
import torch

from tests.gpu.target import BACKEND, ON_GPU, end_rehearsal
from tests.oracle import Plain, arguments, layout
from tests.project.toy import recorded

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.__version__ < "2.10", reason="fsdp needs torch 2.10")]
TWO_GPUS = pytest.mark.gpu(devices=2)
FSDP = [ON_GPU, "trainer.strategy=fsdp"]
STOP = {"env": {"TOY_FAULT": "SIGTERM:2:0"}, "expect": 143}


@pytest.mark.parametrize(
    ("shape", "within"),
    [
        ("1a2", "job"),
        pytest.param("2a2", "job", marks=TWO_GPUS),
        pytest.param("2x2", "node", marks=pytest.mark.gpu(devices=4)),
    ],
)
def test_a_sharded_run_resumes_to_the_plain_loops_weights(app, shape, within):
    task = {"size": 53, "batch": 13, "tokens": 9}  # An epoch's last step has one sample, so some ranks only serve.
    command = [
        *arguments(**task),
        *FSDP,
        *layout(shape),
        f"trainer.shard_within={within}",
        "trainer.gradient_clip_val=0.5",
    ]
    app.train(*command, **STOP)
    run = app.train(*command)
    assert shape == "1a2" or f"over {BACKEND}" in run.said
    assert Plain(**task, clip=0.5).gap(run) < 1e-9


@TWO_GPUS
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_sharded_resume_is_bit_for_bit(app, precision):
    task = [*arguments(model="sharded_on_device.Deep", width=512, epochs=1), *FSDP, *layout("2")]
    task += [f"trainer.precision={precision}", "trainer.deterministic=true", "checkpoint.every_n_steps=2"]
    alone = app.train(*task, into="alone")
    app.train(*task, **STOP)
    assert app.train(*task).weights.equal(alone.weights)


@TWO_GPUS
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(app):
    task = arguments(model="sharded_on_device.OverflowsInOneShard", epochs=1, val=0, fused=True)
    state = app.train(*task, *FSDP, *layout("2"), "trainer.precision=16-mixed").checkpoint()
    end_rehearsal("the gradient scaler")
    assert state["MixedPrecision"]["scale"] == 2**15
    assert {int(each["step"]) for each in state["optimizer_states"][0]["state"].values()} == {4}


@TWO_GPUS
def test_the_host_does_not_wait_between_logged_sharded_steps(app):
    task = [*arguments(model="pacing.NeverWaiting", size=240, epochs=1), "trainer.log_every_n_steps=10"]
    assert app.train(*task, *FSDP, *layout("2a2"), "trainer.gradient_clip_val=0.5").result["global_step"] == 20


@TWO_GPUS
def test_no_gpu_holds_the_whole_model_at_the_start(app):
    app.train(*arguments(model="sharded_on_device.Deep", width=512, size=12, epochs=1, val=0), *FSDP, *layout("2"))
    end_rehearsal("the allocator's peak")
    peaks = recorded(app.cwd, "peak")
    assert len(peaks) == 2 and max(peaks) < 0.75 * 16 * 512 * 512 * 8


@pytest.mark.gpu(devices=2, alone=True)
def test_real_memory_decides_a_sharded_microbatch(app):
    model = "modules.Hungry" if BACKEND == "nccl" else "modules.Limited"
    run = app.train(*arguments(model=model, size=64, batch=64, epochs=1), *FSDP, *layout("2"), env={"LIMIT": 9})
    assert 1 < run.plan["accumulate_grad_batches"] <= 8
    assert Plain(size=64, batch=64, epochs=1).gap(run) < 1e-9
