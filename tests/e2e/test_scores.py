"""Guarantee 2, during training and in command=evaluate and command=predict."""

import os
import signal

import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests.harness import until
from tests.oracle import Plain, arguments, layout, whole
from tests.project import toy


def expected(size):
    indices = range(size)
    mean = sum(indices) / size
    return {
        "val/mean": mean,
        "val/square": sum(index**2 for index in indices) / size,
        "val/count": size,
        "val/max": size - 1,
        "val/first": 5,
        "val/metric": mean,
        "val/listed": size,
        "val/auroc": roc_auc_score([index % 2 for index in indices], list(indices)),
    }


@pytest.mark.parametrize(
    ("size", "shape", "sync"), [(7, "1", False), (7, "3", False), (10, "2", True), (2, "3", True), (3, "2x2", False)]
)
def test_each_sample_is_scored_once(app, size, shape, sync):
    task = arguments(model="modules.Scoring", val=size, sync=sync)
    metrics = app.train(*task, *layout(shape), "data.eval_batch_size=4").result["metrics"]
    wanted = expected(size) | {"train/metric": 24.5, "train/index_epoch": 24.5, "val/best": -5}
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    ("more", "steps"),
    [
        (["trainer.val_check_interval=4", *layout("2a4")], [4, 8, 12, 13]),
        (["trainer.val_check_interval=0.4"], [2, 4, 7, 9, 12, 13]),
        (["+trainer.check_val_every_n_epoch=2"], [10, 13]),
        (["+trainer.limit_train_batches=3", "+trainer.num_sanity_val_steps=2", *layout("1a2")], [3, 6, 9, 12, 13]),
        ([], [5, 10, 13]),
    ],
)
def test_validation_counts_steps_and_scores_the_final_weights(app, more, steps):
    assert list(app.train(*arguments(epochs=None), "trainer.max_steps=13", *more).curve("val/loss")) == steps


def test_a_limit_on_validation_scores_the_same_samples_on_any_layout(app):
    task = [*arguments(model="modules.Scoring", val=40, epochs=1), "+trainer.limit_val_batches=2", *layout("3a2")]
    assert app.train(*task).result["metrics"]["val/count"] == 24


def test_named_validation_sets(app):
    named = "+data.val_dataset={near:{_target_:toy.Points,size:7},far:{_target_:toy.Points,size:2}}"
    metrics = app.train(*arguments(val=None), named, *layout("3")).result["metrics"]
    assert metrics["val/loss/near"] == pytest.approx(Plain(val=7).val_loss, abs=1e-9)
    assert metrics["val/loss/far"] == pytest.approx(Plain(val=2).val_loss, abs=1e-9)


@pytest.fixture(scope="module")
def trained(module_app):
    return module_app.train(*arguments(model="modules.Scoring", val=3)).path


@pytest.mark.parametrize("shape", ["1", "2", "3", "2x2"])
def test_evaluate_needs_only_the_run_folder(app, trained, shape):
    before = (trained / "result.json").read_bytes()
    app.run("command=evaluate", f"run_dir={trained}", *layout(shape))
    scores = app[trained].json("evaluate-val")
    assert (scores["samples"], scores["global_step"], scores["format_version"]) == (3, 10, 1)
    wanted = expected(3) | {"val/loss": Plain(val=3).val_loss}
    assert {name: scores["metrics"][name] for name in wanted} == pytest.approx(wanted, abs=1e-7)
    assert (trained / "result.json").read_bytes() == before


@pytest.mark.parametrize("target", ["toy.Points", "sources.Stream"])
def test_evaluate_takes_a_checkpoint_and_a_new_split(app, trained, target):
    more = ["split=test", f"+data.test_dataset={{_target_:{target},size:11}}", "data.eval_batch_size=2", *layout("2")]
    app.run("command=evaluate", f"ckpt_path={trained}/checkpoints/last.ckpt", "run_dir=scores", *more)
    scores = app["scores"].json("evaluate-test")
    assert scores["samples"] == 11
    assert scores["metrics"]["test/loss"] == pytest.approx(Plain(val=11).val_loss, abs=1e-9)


def test_evaluate_refuses_what_it_cannot_score(app, trained):
    assert "data.test_dataset is not set" in app.refused("command=evaluate", f"run_dir={trained}", "split=test")
    assert "of another model" in app.refused("command=evaluate", f"run_dir={trained}", "+model.width=3")
    assert "holds no checkpoint" in app.refused("command=evaluate", "run_dir=nowhere")
    assert "run_dir, or ckpt_path" in app.refused("command=predict")


def predicted(folder):
    batches = [batch for shard in folder.glob("predictions/*.pt") for batch in torch.load(shard, weights_only=True)]
    indices = torch.tensor([index for batch in batches for index in batch["indices"]])
    assert indices.equal(torch.cat([batch["output"]["index"] for batch in batches]))
    return indices.sort().values.tolist(), torch.cat([batch["output"]["y"] for batch in batches])[indices.argsort()]


@pytest.mark.parametrize(("size", "shape"), [(23, "2x2"), (2, "3")])
def test_prediction_holds_each_index_once(app, trained, size, shape):
    more = [f"+data.predict_dataset={{_target_:toy.Points,size:{size}}}", "data.eval_batch_size=4", *layout(shape)]
    app.run("command=predict", f"ckpt_path={trained}/checkpoints/last.ckpt", "run_dir=out", *more)
    indices, values = predicted(app.cwd / "out")
    assert indices == list(range(size))
    assert torch.allclose(values, Plain().net(whole(toy.Points(size), indices)[0]), atol=1e-9)


@pytest.mark.parametrize("target", ["toy.Points", "sources.Stream"])
def test_prediction_continues_on_another_layout(app, trained, target):
    command = ["command=predict", f"ckpt_path={trained}/checkpoints/last.ckpt", "run_dir=out", "data.eval_batch_size=2"]
    command.append(f"+data.predict_dataset={{_target_:{target},size:400}}")
    first = app.start(*command, *layout("2"), env={"TOY_DELAY": 0.2})
    until(lambda: "step 1" in first.out or first.code is not None)
    os.kill(first.pid, signal.SIGTERM)
    first.wait(143)
    assert 0 < len(predicted(app.cwd / "out")[0]) < 400
    assert "there already" in app.run(*command, *layout("3")).out
    assert predicted(app.cwd / "out")[0] == list(range(400))
    app.run(*command)
    assert predicted(app.cwd / "out")[0] == list(range(400))
    assert "other data" in app.run(*command[:-1], command[-1].replace("400", "9"), expect=2).err
