"""trainer.strategy=fsdp through the real command line, on the pretend device of tests/pretend."""

import pytest
import torch

from tests import exact, pretend
from tests.e2e.test_host_syncs import RECIPES, TEN_STEPS, waits
from tests.e2e.test_pretend_gpu import stop_after
from tests.e2e.test_scores import predicted
from tests.oracle import Plain, arguments, layout
from tests.project.toy import Points, recorded

pytestmark = pretend.needed
slow = pytest.mark.slow
FSDP = "trainer.strategy=fsdp"
DEEP = "sharded_on_device.Deep"
DEEP_BYTES = 16 * 256 * 256 * 8


@pytest.fixture
def gpus(app):
    return pretend.machine(app, gpus=4)


@pytest.mark.parametrize(("shape", "within"), [("2a2", "job"), pytest.param("2x2", "node", marks=slow)])
def test_train_stop_resume_evaluate_and_predict(gpus, shape, within):
    task = {"size": 53, "batch": 13, "tokens": 9, "schedule": "cosine"}  # An epoch's last step has one sample.
    command = [*arguments(**task), *layout(shape), FSDP, f"trainer.shard_within={within}"]
    command += ["trainer.gradient_clip_val=0.5"]
    plain = Plain(**task, clip=0.5)
    gpus.train(*command, **stop_after(2))
    run = gpus.train(*command)
    assert all(words in run.said for words in ("· fsdp", "on pretend", "continuing from step 3"))
    assert "is deprecated" not in run.said
    assert plain.gap(run) < 1e-9
    assert run.curve("train/loss") == pytest.approx(plain.losses, abs=1e-9)

    assert "· fsdp" in gpus.run("command=evaluate", "run_dir=run", *layout("2")).out
    assert run.json("evaluate-val")["metrics"]["val/loss"] == pytest.approx(plain.val_loss, abs=1e-9)

    gpus.run("command=predict", "run_dir=run", "+data.predict_dataset={_target_:toy.Points,size:11}", *layout("2"))
    indices, values = predicted(run.path)
    assert indices == list(range(11))
    assert torch.allclose(values, plain.net(Points(11).x.double()), atol=1e-9, rtol=0)


@slow
def test_resume_is_bit_for_bit_with_every_kind_of_state(app):
    gpus = pretend.machine(app, host_collectives=True)
    task = [*exact.EVERYTHING, "trainer.max_steps=6", *layout("2"), FSDP]
    alone = gpus.train(*task, into="alone")
    gpus.train(*task, **stop_after(2))
    run = gpus.train(*task)
    assert "not restored" not in run.said
    assert exact.outcome(run) == exact.outcome(alone)


@slow
@pytest.mark.parametrize("fused", [True, False])
def test_an_overflow_in_one_ranks_shard_skips_the_step_on_all(gpus, fused):
    task = arguments(model="sharded_on_device.OverflowsInOneShard", epochs=1, val=0, fused=fused)
    task += ["trainer.precision=16-mixed", "trainer.gradient_clip_val=0.005", *layout("2")]
    replicated, sharded = gpus.train(*task, into="ddp"), gpus.train(*task, FSDP)
    state = sharded.checkpoint()
    assert state["MixedPrecision"]["scale"] == 2**15
    assert {int(each["step"]) for each in state["optimizer_states"][0]["state"].values()} == {4}
    assert (sharded.weights - replicated.weights).abs().max() < 1e-6


@slow
def test_bf16_mixed_is_the_run_that_it_is_under_ddp(gpus):
    task = [*arguments(epochs=1), "trainer.precision=bf16-mixed", *layout("2")]
    replicated, sharded = gpus.train(*task, into="ddp"), gpus.train(*task, FSDP)
    assert {tensor.dtype for tensor in sharded.checkpoint()["state_dict"].values()} == {torch.float32}
    assert (sharded.weights - replicated.weights).abs().max() < 1e-3
    assert 1e-6 < Plain(epochs=1).gap(sharded) < 0.05


@slow
@pytest.mark.parametrize(("recipe", "precision"), [("gpt", "bf16-mixed"), ("supervised", "16-mixed")])
def test_a_recipe_never_waits(app, gpus, recipe, precision):
    more = [f"trainer.precision={precision}", "trainer.gradient_clip_val=1", *layout("2a2"), FSDP]
    assert gpus.train(*RECIPES[recipe], *TEN_STEPS, *more).result["global_step"] == 10
    assert waits(app) == {}
    assert waits(app, steps=[9, 10])


@slow
def test_no_device_holds_the_whole_model(app):
    """On four devices, a quarter of the weights, of their gradients and of the momentum is less than the weights."""
    gpus = pretend.machine(app, gpus=4, memory=int(1.25 * DEEP_BYTES))
    task = [*arguments(model=DEEP, size=24, epochs=1), *layout("4")]
    assert f"The model itself does not fit. {FSDP}" in gpus.train(*task, into="ddp", expect=1).said

    gpus.train(*task, FSDP, **stop_after(0))
    assert max(recorded(app.cwd, "peak")) < 0.5 * DEEP_BYTES
    run = gpus.train(*task, FSDP)
    assert "out of memory" not in run.said
    assert (run.weights - app.train(*task, *layout("1"), into="cpu").weights).abs().max() < 1e-9

    small_gpus = pretend.machine(app, gpus=4, memory=int(0.6 * DEEP_BYTES))
    small_gpus.run("command=evaluate", "run_dir=run", *layout("4"))
    assert FSDP in small_gpus.run("command=evaluate", "run_dir=cpu", *layout("4"), expect=1).err


@slow
def test_the_gpus_memory_decides_the_microbatch(app):
    gpus = pretend.machine(app, memory=int(5.5 * 2**20))
    task = {"size": 48, "batch": 24, "epochs": 1}
    run = gpus.train(*arguments(model="on_device.Hungry", **task), *layout("2"), FSDP)
    assert run.plan["per_device_batch_size"] == 4
    assert Plain(**task).gap(run) < 1e-9


@slow
def test_a_background_save_holds_its_own_step(gpus):
    """Large shards travel through pinned memory, which holds garbage until the copy is awaited."""
    task = [*arguments(model=DEEP, width=384, size=36, epochs=1, val=0), *layout("2"), FSDP]
    run = gpus.train(*task, "checkpoint.every_n_steps=2")
    assert pretend.events(gpus, "copy", to="host", pinned=True, rank=1)
    two_steps = gpus.train(*task, "trainer.max_steps=2", into="two")
    assert exact.state(run, "step-00000002")["state_dict"] == exact.state(two_steps)["state_dict"]
