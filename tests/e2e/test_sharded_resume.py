"""State leaves a sharded run and enters it: a resume on any layout, init_from, and evaluation."""

import os
import shutil
from unittest import mock

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch

from tests import exact, oracle, pretend
from tests.e2e.test_scores import predicted
from tests.harness import ROOT
from tests.project import derived, sharded, toy
from tests.stock import find, gap, ours, stock
from trainer_app.data.order import Shuffled

SIZE, BATCH, VAL, EPOCHS, STEPS, CLIP = 29, 13, 7, 3, 9, 0.1
LAYOUTS = {
    "ddp 1": ["trainer.devices=1", "trainer.strategy=ddp"],
    "ddp 2": ["trainer.devices=2", "trainer.strategy=ddp", "trainer.find_unused_parameters=true"],
    "fsdp 1": ["trainer.devices=1", "trainer.strategy=fsdp"],
    "fsdp 2": ["trainer.devices=2", "trainer.strategy=fsdp"],
    "fsdp 3": ["trainer.devices=3", "trainer.strategy=fsdp"],
    "hybrid": [*oracle.layout("2x2"), "trainer.strategy=fsdp", "trainer.shard_within=node"],
}
HABIT = [*LAYOUTS["fsdp 2"], "data.global_batch_size=8"]


def arguments(model="WithHooks"):
    run = oracle.arguments(SIZE, BATCH, EPOCHS, VAL, model=f"derived.{model}")
    return [*run, f"trainer.gradient_clip_val={CLIP}", f"+data.test_dataset={{_target_:toy.Points,size:{VAL}}}"]


def stop_in(step):
    return {"env": {"TOY_FAULT": f"SIGTERM:{step - 1}:0:always"}, "expect": 143}


def end_of(run):
    return torch.load(run.path / "end.pt")


class Plain:
    """One process of plain PyTorch, with an average."""

    def __init__(self):
        data = toy.Points(SIZE)
        torch.manual_seed(0)
        self.net = net = sharded.Everything().double()
        self.average = derived.copies(net)
        optimizer = sharded.optimizer_for(net.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for epoch in range(EPOCHS):
            order = Shuffled(SIZE, 0, epoch)[:]
            for start in range(0, SIZE, BATCH):
                optimizer.zero_grad()
                sharded.loss_of(net, oracle.whole(data, order[start : start + BATCH])).backward()
                torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP)
                optimizer.step()
                scheduler.step()
                derived.follow(self.average.values(), net)

    def assert_is(self, run):
        end = end_of(run)
        del end["share"]
        assert (end.pop("steps"), set(end.pop("counts").tolist())) == (STEPS, {STEPS})
        torch.testing.assert_close(end.pop("weights"), derived.flat(self.net.parameters()), rtol=0, atol=1e-9)
        assert len(end) >= 4
        torch.testing.assert_close(end, dict.fromkeys(end, derived.flat(self.average.values())), rtol=0, atol=1e-9)

    def loss(self):
        return sharded.loss_of(self.net, oracle.whole(toy.Points(VAL), range(VAL))).item()


@pytest.fixture(scope="module")
def plain():
    return Plain()


@pytest.fixture(scope="module")
def alone(module_app):
    return module_app.train(*arguments(), *LAYOUTS["fsdp 2"])


def test_a_sharded_run_and_its_averages_continue_bit_for_bit(app, alone, plain):
    app.train(*arguments(), *LAYOUTS["fsdp 2"], **stop_in(4))
    run = app.train(*arguments(), *LAYOUTS["fsdp 2"])
    assert "continuing from step 4" in run.said and "not restored" not in run.said
    torch.testing.assert_close(end_of(run), end_of(alone), rtol=0, atol=0)
    assert exact.state(run) == exact.state(alone)
    plain.assert_is(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layouts"),
    [("WithHooks", ["fsdp 3", "ddp 2", "hybrid"]), ("Net", ["ddp 1", "fsdp 2", "fsdp 1", "fsdp 3"])],
    ids=["3 ranks, ddp, hybrid", "without a save hook"],
)
def test_a_run_moves_between_strategies_and_layouts(app, plain, model, layouts):
    for step, layout in zip([2, 4, 7], layouts[:-1], strict=False):
        run = app.train(*arguments(model), *LAYOUTS[layout], **stop_in(step))
        assert run.result["global_step"] == step and "(hooks)" not in run.said
    run = app.train(*arguments(model), *LAYOUTS[layouts[-1]])
    plain.assert_is(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "step"), [("Swa", 9), ("Rewritten", 4), ("Wrapped", 2), ("Mining", 5), ("AccumulatesByHand", 2)]
)
def test_a_habit_survives_a_stop_under_either_strategy(app, name, step):
    alone = ours(app, name, *HABIT, into="alone")
    assert ours(app, name, *HABIT, stop=step).result["global_step"] == step
    run = ours(app, name, *HABIT)
    assert run.ends == alone.ends
    assert "not restored" not in run.said

    ours(app, name, *HABIT, "trainer.strategy=ddp", stop=step, into="moved")
    assert gap(ours(app, name, *HABIT, into="moved").ends[0], alone.ends[0]) < 1e-9


@pytest.mark.slow
def test_shards_that_only_one_rank_keeps_are_named(app):
    task = [*arguments("Net"), *LAYOUTS["fsdp 2"], "+callbacks.best._target_=derived.OnOneRank"]
    app.train(*task, "trainer.max_steps=1")
    assert "callbacks.best.weights was sharded, and only some" in app.train(*task, "trainer.max_steps=2").said


@pytest.mark.slow
def test_an_averaged_run_of_the_first_release_continues_sharded(app):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1-averaged", app.cwd / "run")
    run = ours(app, "Averaged", *HABIT)
    assert "continuing from step 4" in run.said
    assert run.ends[0]["values"] == pytest.approx(stock(app.cwd, "Averaged")["values"], abs=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_stock_checkpoint_continues_sharded(app):
    trainer = pl.Trainer(accelerator="cpu", precision="64-true", max_epochs=1, logger=False, default_root_dir=app.cwd)
    with mock.patch.dict(os.environ, HABIT_OUT=str(app.cwd / "first")):
        trainer.fit(find("Averaged")())
    run = ours(app, "Averaged", *HABIT, f"ckpt_path='{trainer.checkpoint_callback.best_model_path}'")
    assert run.ends[0]["values"] == pytest.approx(stock(app.cwd, "Averaged")["values"], abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "layout"),
    [("folder", "fsdp 3"), ("folder", "ddp 1"), ("bare.pt", "fsdp 2"), ("w.safetensors", "fsdp 2")],
)
def test_init_from_takes_any_source(app, alone, source, layout):
    saved = alone.checkpoint()["state_dict"]
    bare = {name.removeprefix("net."): tensor.clone() for name, tensor in saved.items()}
    torch.save(bare | {"first.weight": bare["first.weight"].t().contiguous().t()}, app.cwd / "bare.pt")
    safetensors.torch.save_file(bare, app.cwd / "w.safetensors")
    (app.cwd / "folder").symlink_to(alone.path / "checkpoints" / "last.ckpt")
    start = [f"init_from={source}", "freeze=[net.blocks,net.first,net.temperature]", "trainer.max_steps=1"]
    run = app.train(*arguments("Net"), *LAYOUTS[layout], *start)
    assert f"{len(saved)} of {len(saved)} tensors" in run.said
    for name, tensor in run.checkpoint()["state_dict"].items():
        if name.startswith(("net.blocks", "net.first", "net.temperature")):
            assert tensor.equal(saved[name]), name


@pytest.mark.slow
def test_either_format_is_evaluated_under_either_strategy(app, alone):
    plain = Plain()
    trained = plain.loss()
    for parameter, average in zip(plain.net.parameters(), plain.average.values(), strict=True):
        parameter.data = average
    app.run("command=export", f"ckpt_path={alone.path}/checkpoints/last.ckpt", "run_dir=one")
    sources = {"ddp 1": alone.path / "checkpoints/last.ckpt", "fsdp 2": "one/export/model.ckpt"}
    for number, (layout, path) in enumerate(sources.items()):
        command = [*arguments(), *LAYOUTS[layout], "command=evaluate", f"ckpt_path={path}"]
        scores = app.train(*command, into=f"val-{number}").json("evaluate-val")["metrics"]
        assert scores["val/loss"] == pytest.approx(trained, abs=1e-9)
        assert set(toy.recorded(app.cwd, "sharded")[-1:]) == {layout != "ddp 1"}
        scores = app.train(*command, "split=test", into=f"test-{number}").json("evaluate-test")["metrics"]
        assert scores["test/loss"] == pytest.approx(plain.loss(), abs=1e-9)


@pytest.mark.slow
def test_a_sharded_run_is_tested_and_predicts(app):
    plain = Plain()
    run = app.train(*arguments("Net"), *LAYOUTS["fsdp 3"], "test=true")
    assert run.json("evaluate-test")["metrics"]["test/loss"] == pytest.approx(plain.loss(), abs=1e-9)
    app.train("command=predict", f"+data.predict_dataset={{_target_:toy.Points,size:{VAL}}}", *LAYOUTS["fsdp 2"])
    x, _, _, index = oracle.whole(toy.Points(VAL), range(VAL))
    torch.testing.assert_close(predicted(run.path)[1], plain.net(x, index).detach(), rtol=0, atol=1e-9)


@pytest.mark.slow
@pretend.needed
def test_a_run_on_a_device_moves_between_the_strategies(app, plain):
    gpus = pretend.machine(app)
    gpus.train(*arguments(), *LAYOUTS["ddp 1"], **stop_in(2))
    gpus.train(*arguments(), *LAYOUTS["fsdp 2"], **stop_in(4))
    plain.assert_is(gpus.train(*arguments(), *LAYOUTS["fsdp 2"]))


@pytest.mark.slow
def test_every_kind_of_state_continues_bit_for_bit(app):
    task = [*exact.EVERYTHING, "trainer.max_steps=7", *LAYOUTS["fsdp 2"]]
    alone = exact.outcome(app.train(*task, into="alone"))
    app.train(*task, **stop_in(5))
    run = app.train(*task)
    assert "not restored" not in run.said
    assert exact.outcome(run) == alone
