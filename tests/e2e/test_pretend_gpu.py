"""The GPU path, through the real command line, on the pretend device of tests/pretend."""

import pytest
import torch

from tests import exact, pretend
from tests.e2e.test_scores import predicted
from tests.oracle import Plain, arguments, layout
from tests.project.toy import Points, recorded
from tests.stock import gap, ours

pytestmark = pretend.needed
slow = pytest.mark.slow


@pytest.fixture
def gpus(app):
    return pretend.machine(app)


def stop_after(step):
    return {"env": {"TOY_FAULT": f"SIGTERM:{step}:0"}, "expect": 143}


@pytest.mark.parametrize("shape", ["1a3", "2a2"])
def test_train_stop_resume_evaluate_and_predict(gpus, shape):
    task = {"size": 53, "batch": 13, "tokens": 9, "schedule": "cosine"}  # An epoch's last step has one sample.
    command = [*arguments(**task), *layout(shape), "trainer.gradient_clip_val=0.5"]
    plain = Plain(**task, clip=0.5)
    gpus.train(*command, **stop_after(2))
    run = gpus.train(*command)
    assert ("on pretend" in run.said, "continuing from step 3" in run.said) == (True, True)
    assert "is deprecated" not in run.said  # as torch calls some variables for NCCL
    assert plain.gap(run) < 1e-9
    assert run.curve("train/loss") == pytest.approx(plain.losses, abs=1e-9)

    gpus.run("command=evaluate", "run_dir=run", *layout(shape[0]))
    assert run.json("evaluate-val")["metrics"]["val/loss"] == pytest.approx(plain.val_loss, abs=1e-9)

    gpus.run("command=predict", "run_dir=run", "+data.predict_dataset={_target_:toy.Points,size:11}", *layout(shape[0]))
    indices, values = predicted(run.path)
    assert indices == list(range(11))
    assert torch.allclose(values, plain.net(Points(11).x.double()), atol=1e-9, rtol=0)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_resume_is_bit_for_bit_with_every_kind_of_state(app, ranks):
    """It has dropout, weight averaging, tensors in attributes, and torchmetrics on the GPU and on the CPU."""
    gpus = pretend.machine(app, host_collectives=True)
    task = [*exact.EVERYTHING, "trainer.max_steps=6", f"trainer.devices={ranks}"]
    alone = gpus.train(*task, into="alone")
    gpus.train(*task, **stop_after(2))
    run = gpus.train(*task)
    assert "not restored" not in run.said
    assert exact.outcome(run) == exact.outcome(alone)
    assert torch.allclose(run.weights, app.train(*task, into="cpu").weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=slow), 2])
def test_the_gpus_memory_decides_the_microbatch(app, ranks):
    gpus = pretend.machine(app, memory=int(5.5 * 2**20))
    task = {"size": 48, "batch": 24, "epochs": 1}
    run = gpus.train(*arguments(model="on_device.Hungry", **task), f"trainer.devices={ranks}")
    assert run.plan["per_device_batch_size"] == {1: 5, 2: 4}[ranks]
    assert Plain(**task).gap(run) < 1e-9


@slow
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("stochastic.Stochastic", ["data.global_batch_size=16", "data.microbatches_per_step=3"]),
        ("stochastic.ContrastiveWithDropout", ["data.global_batch_size=27", "trainer.accumulate_grad_batches=2"]),
        ("Plain", ["data.rebatch=false", "trainer.compress_gradients=true"]),
        ("SecondOrder", []),
        ("Adversarial", []),
    ],
    ids=["fixed microbatches", "encode_step", "whole batches", "LBFGS", "manual optimization"],
)
def test_two_gpus_and_a_resume_give_what_two_cpus_give(app, gpus, name, more):
    on_cpus = ours(app, name, *layout("2"), *more, into="cpu")
    ours(gpus, name, *layout("2"), *more, "trainer.max_steps=1")
    run = ours(gpus, name, *layout("2"), *more)
    assert "continuing from step 1" in run.said
    assert max(gap(*ends) for ends in zip(on_cpus.ends, run.ends, strict=True)) < 1e-9


@slow
def test_gradients_pass_through_all_gather_on_cpus_and_gpus(app, gpus):
    task = arguments(model="on_device.GathersWithGradients", size=24, epochs=1, val=0)
    one = app.train(*task, into="one")
    for name, machine in ("cpus", app), ("gpus", gpus):
        two = machine.train(*task, *layout("2"), into=name)
        assert (two.weights - one.weights).abs().max() < 1e-9, name


@slow
def test_a_run_moves_between_gpus_and_cpus_and_is_exported(app, gpus):
    gpus.train(*arguments(), *layout("2"), **stop_after(2))
    app.train(*arguments(), *layout("1"), **stop_after(5))
    run = gpus.train(*arguments())
    assert Plain().gap(run) < 1e-9
    gpus.run("command=export", "run_dir=run")
    exported = torch.load(run.path / "export" / "model.ckpt", weights_only=True)["state_dict"]
    assert torch.cat([tensor.flatten() for tensor in exported.values()]).equal(run.weights)


@slow
def test_a_background_save_holds_its_own_step(gpus):
    run = gpus.train(*arguments(model="modules.Large", epochs=1), "checkpoint.every_n_steps=2")
    assert run.checkpoint("step-00000004")["state_dict"]["ballast"].unique().tolist() == [4]


@slow
def test_verify_passes(gpus):
    gpus.run("command=verify", *arguments(), *layout("2"))  # It exits with 1 where runs differ.
    assert pretend.events(gpus, "copy", rank=1)


@slow
def test_a_bad_loss_is_found_before_the_next_save(gpus):
    more = ["trainer.log_every_n_steps=50", "checkpoint.every_n_steps=2"]
    run = gpus.train(*arguments(), *more, env={"TOY_FAULT": "nan:2:0"}, expect=1)
    assert ("in step 3" in run.said, run.checkpoint()["global_step"]) == (True, 2)


@pytest.mark.parametrize(("ranks", "more"), [pytest.param(1, [], marks=slow), (2, ["+trainer.inference_mode=true"])])
def test_a_torchmetric_may_stay_on_the_cpu(app, ranks, more):
    gpus = pretend.machine(app, host_collectives=True)
    run = gpus.train(*arguments(model="on_device.ScoresOnBothSides", epochs=1), f"trainer.devices={ranks}", *more)
    gpus.run("command=evaluate", "run_dir=run", f"trainer.devices={ranks}")
    for result in run.result, run.json("evaluate-val"):
        scores = [result["metrics"][f"val/{name}"] for name in ("moved", "on_host", "mean_rank")]
        assert scores == [sum(range(7)), sum(range(7)), (ranks - 1) / 2]


def test_what_is_drawn_on_the_gpu_while_building_follows_the_seed(app, gpus):
    task = [*arguments(model="on_device.BuiltOnTheGpu", epochs=1, val=0), "seed=5", *layout("2")]
    gpus.train(*task, "data.train_dataset._target_=on_device.PointsFromTheGpu")
    first_draw = torch.rand((), generator=torch.Generator().manual_seed(5)).item()
    assert sorted(recorded(app.cwd, "drawn")) == [
        [name, first_draw] for name in ("data", "model", "setup") for _ in "12"
    ]


@slow
def test_a_collate_function_that_draws_on_the_gpu_resumes_bit_for_bit(gpus):
    task = [*arguments(), "data.collate_fn=on_device.collate_with_gpu_noise", *layout("1a2")]
    alone = gpus.train(*task, into="alone")
    gpus.train(*task, **stop_after(2))
    assert gpus.train(*task).weights.equal(alone.weights)


@pytest.mark.parametrize(
    ("module", "message"),
    [("ForgetsATensor", "to be on the same device"), ("ReducesOnTheHost", "a CPU tensor in a device collective")],
)
def test_a_mistake_that_the_cpu_hides_fails_the_run(gpus, module, message):
    assert message in gpus.train(*arguments(model=f"on_device.{module}"), expect=1).said
