"""Existing Lightning code, unmodified."""

import json

import pytest
import torch

from tests.oracle import Plain, arguments, layout, whole
from tests.project import toy
from tests.project.toy import recorded


def same(first, second):
    return (first.weights - second.weights).abs().max() < 1e-9


def from_module(model="toy.Net", **options):
    node = ",".join(f"{name}:{value}" for name, value in {"_target_": "sources.Module", **options}.items())
    return [each for each in arguments(model=model, batch=None) if "_dataset" not in each] + [
        f"+data.module={{{node}}}"
    ]


def test_both_of_lightnings_names_work_together(app):
    callbacks = ["+callbacks.a._target_=other_name.Witness", "+callbacks.b._target_=modules.Counter"]
    run = app.train(*arguments(model="other_name.Net"), *layout("2a2"), *callbacks)
    assert Plain().gap(run) < 1e-9
    assert recorded(app.cwd, "witness") == [True, True]
    assert run.result["metrics"]["counted"] == 10


def test_a_data_module_keeps_its_hooks_and_is_prepared_once_per_node(app):
    many = app.train(*from_module(validations=2), "data.global_batch_size=12", *layout("2x2a2"), into="many")
    assert recorded(app.cwd, "prepared") == [0, 1]
    one = app.train(*from_module(validations=2), "data.global_batch_size=12", into="one")
    assert same(one, many)
    assert many.result["metrics"] == pytest.approx(one.result["metrics"], abs=1e-9)
    assert {"val/loss/dataloader_idx_0", "val/loss/dataloader_idx_1"} < set(one.result["metrics"])
    assert "batch_size 6 → 2, num_workers 3 → 0" in many.said
    app.run("command=evaluate", "run_dir=one", "split=test", *layout("2"))
    assert app["one"].json("evaluate-test")["samples"] == 7


def test_a_data_modules_batch_size_is_per_device_and_a_resume_keeps_the_global_one(app):
    run = app.train(*from_module(), *layout("2"))
    assert run.plan["global_batch_size"] == 12
    assert "depends on the layout" in run.said
    run = app.train(*from_module(), "trainer.max_epochs=3")
    assert (run.plan["global_batch_size"], run.plan["accumulate_grad_batches"]) == (12, 2)


def test_a_weighted_sampler_is_honoured(app):
    task = [*from_module("modules.Seeing", sampler="weighted"), "data.global_batch_size=12"]
    one, many = app.train(*task, into="one"), app.train(*task, *layout("3a2"), into="many")
    assert {index % 2 for _, indices, _ in recorded(app.cwd, "samples") for index in indices} == {1}
    assert same(one, many)
    assert one.result["samples_seen"] == 72
    assert "WeightedRandomSampler" in one.said


def test_a_batch_sampler_gives_its_order(app):
    task = [*from_module(sampler="batches"), "data.global_batch_size=6"]
    one = app.train(*task, into="one")
    assert same(one, app.train(*task, *layout("2"), into="two"))
    assert (one.result["samples_seen"], "but not its batches" in one.said) == (24, True)


def test_a_model_may_bring_its_own_loader(app):
    task = [each for each in arguments(model="sources.SelfContained", batch=None) if "_dataset" not in each]
    assert Plain().gap(app.train(*task)) < 1e-9


@pytest.mark.parametrize("collate", ["modules.as_dict", "modules.as_dataclass"])
def test_dict_and_dataclass_batches(app, collate):
    assert (
        Plain().gap(app.train(*arguments(model="modules.Unpacking"), f"data.collate_fn={collate}", *layout("2a2")))
        < 1e-9
    )


def test_reduce_on_plateau(app):
    run = app.train(*arguments(schedule="plateau", epochs=4), *layout("3a2"))
    assert Plain(schedule="plateau", epochs=4).gap(run) < 1e-9


def test_early_stopping_finishes_the_run_for_good(app):
    task = [*arguments(epochs=50), "callbacks=early_stopping", "+callbacks.early_stopping.min_delta=100", *layout("2")]
    run = app.train(*task)
    assert (run.result["status"], run.result["global_step"]) == ("finished", 20)
    (run.path / "result.json").unlink()
    assert app.train(*task).result["global_step"] == 20


def test_one_rank_may_ask_to_stop(app):
    run = app.train(*arguments(), "+callbacks.stop._target_=modules.StopOnFirstRank", *layout("2"))
    assert Plain(steps=3).gap(run) < 1e-9
    assert list(run.curve("val/loss")) == [3]


def test_lightnings_own_callbacks(app):
    callbacks = "pytorch_lightning.callbacks"
    more = [
        f"+callbacks.lr._target_={callbacks}.LearningRateMonitor",
        f"+callbacks.own._target_={callbacks}.ModelCheckpoint",
    ]
    more += ["+callbacks.own.dirpath=theirs", "+callbacks.own.monitor=val/loss"]
    run = app.train(*arguments(schedule="step"), *more, *layout("2a2"))
    assert list(run.curve("lr-SGD").values())[:2] == pytest.approx([0.05, 0.0475])
    assert len(list((app.cwd / "theirs").glob("*.ckpt"))) == 1


@pytest.mark.parametrize("shape", ["1a6", "3a2"])
def test_a_step_that_returns_none_leaves_its_samples_out(app, shape):
    run = app.train(*arguments(model="modules.Skipping", size=30, batch=6), *layout(shape), "data.shuffle=false")
    torch.manual_seed(0)
    net, data = toy.network().double(), toy.Points(30)
    optimizer = toy.optimizer(net)[0]
    for step in (step for step in range(10) if step % 3 != 1):
        optimizer.zero_grad()
        toy.mean_loss(net, whole(data, [i for i in range(step % 5 * 6, step % 5 * 6 + 6) if i % 5])).backward()
        optimizer.step()
    assert (run.weights - torch.cat([p.detach().flatten() for p in net.parameters()])).abs().max() < 1e-9


def test_manual_optimization_with_two_optimizers(app):
    task = arguments(model="modules.Manual")
    one = app.train(*task, into="one")
    app.train(*task, *layout("3"), into="three", env={"TOY_FAULT": "SIGTERM:2:1"}, expect=143)
    assert same(one, app.train(*task, *layout("2"), into="three"))
    assert (one.result["global_step"], "manual optimization" in one.said) == (10, True)
    assert "manual optimization" in app.refused(*task, *layout("1a2"))


def test_an_optimizer_that_runs_the_step_several_times(app):
    task = arguments(model="modules.SecondOrder", epochs=1, size=24)
    assert same(app.train(*task, into="one"), app.train(*task, *layout("2a2"), into="two"))


def test_unused_parameters_are_named(app):
    task = [*arguments(model="modules.Unused"), *layout("2a2")]
    said = app.train(*task, expect=1).said
    assert "spare.weight" in said
    assert "trainer.find_unused_parameters=true" in said
    assert same(app.train(*task, "trainer.find_unused_parameters=true"), app.train(*task[:-2], into="one"))


def streamed(more="", **task):
    task = [each for each in arguments(**task) if "train_dataset" not in each]
    return [*task, f"+data.train_dataset={{_target_:sources.Stream{more}}}"]


@pytest.mark.parametrize(("shape", "workers"), [("1", 0), ("3a2", 0), ("2", 2)])
def test_an_iterable_is_the_same_run_on_any_layout(app, shape, workers):
    run = app.train(*streamed(), *layout(shape), f"data.num_workers={workers}")
    assert Plain(order=lambda _: list(range(50))).gap(run) < 1e-9
    assert list(run.curve("val/loss")) == [5, 10]


def test_ranks_that_run_dry_at_different_times(app):
    """Three batches on one rank and five on the other."""
    run = app.train(*streamed(",shares:[12,20]", batch=8, epochs=1), *layout("2"))
    order = [*range(4), *range(12, 16), *range(4, 8), *range(16, 20), *range(8, 12), *range(20, 32)]
    assert Plain(batch=8, epochs=1, order=lambda _: order).gap(run) < 1e-9
    assert (run.result["samples_seen"], "shards itself" in run.said) == (32, True)


@pytest.mark.slow
@pytest.mark.parametrize("more", [",by:rank_worker", ",by:worker", ",by:rank", ",shares:[0,50]"])
def test_a_self_sharding_iterable_gives_each_sample_once_and_resumes(app, more):
    task = [*streamed(more, model="modules.Scoring"), *layout("2a2"), "data.num_workers=2"]
    whole_run = app.train(*task, into="whole")
    assert list(whole_run.curve("train/index_epoch").values()) == pytest.approx([24.5, 24.5])
    assert (whole_run.result["global_step"], whole_run.result["samples_seen"]) == (10, 100)
    app.train(*task, env={"TOY_FAULT": "SIGTERM:6:1"}, expect=143)
    assert app.train(*task).weights.equal(whole_run.weights)


def test_an_iterable_that_cannot_be_shared_out_is_refused(app):
    assert "data.sharded" in app.refused(*streamed(",unseeded:true"), *layout("2"))


@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(app, streaming):
    rows = [dict(zip(("x", "y", "mask", "index"), toy.Points()[index], strict=True)) for index in range(50)]
    (app.cwd / "rows.jsonl").write_text("".join(json.dumps(row, default=torch.Tensor.tolist) + "\n" for row in rows))
    node = f"_target_:datasets.load_dataset,path:json,data_files:rows.jsonl,split:train,streaming:{streaming}"
    task = [each for each in arguments(val=None) if "_dataset" not in each] + [f"+data.train_dataset={{{node}}}"]
    env = {"HF_HOME": app.cwd / "cache", "HF_HUB_OFFLINE": 1}
    run = app.train(*task, "data.collate_fn=sources.from_rows", "data.shuffle=false", *layout("2a2"), env=env)
    assert Plain(order=lambda _: list(range(50))).gap(run) < 1e-6  # the file holds ten decimals


def test_supervised_needs_no_lightning_code(app):
    (app.cwd / "mine.py").write_text(
        "import torch\ndef pairs():\n    x = torch.randn(64, 4)\n"
        "    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())\n"
    )
    task = [
        "model=supervised",
        "model.net._target_=torch.nn.Linear",
        "+model.net.in_features=4",
        "+model.net.out_features=2",
    ]
    task += ["data=custom", "+data.train_dataset._target_=mine.pairs", "+data.val_dataset._target_=mine.pairs"]
    run = app.train(*task, "data.global_batch_size=16", "model.lr=0.1", *layout("2"))
    assert run.result["metrics"]["val/acc"] > 0.9


def test_a_rank_that_leaves_its_microbatch_out_still_joins_a_backward_pass_that_is_a_collective(app):
    def train(model, returns_none=False, **options):
        task = arguments(model=f"pacing.{model}", returns_none=returns_none, epochs=1)
        return app.train(*task, *layout("2"), "trainer.hang_timeout=10", into=f"{model}{returns_none}", **options)

    assert same(train("SharingStatistics"), train("NotSharingStatistics"))
    assert "cannot skip a backward pass" in train("SharingStatistics", returns_none=True, expect=1).said


def test_all_ranks_validate_with_rank_0s_buffers_whatever_their_strides(app):
    app.train(*arguments(model="pacing.WithStridedBuffers", epochs=1), *layout("2"))
    assert recorded(app.cwd, "buffers") == [list(range(6))] * 2


@pytest.mark.parametrize("in_train_mode", [True, False])
def test_training_in_eval_mode_gets_a_warning_and_a_frozen_teacher_none(app, in_train_mode):
    run = app.train(*arguments(model="configured.Pretrained", epochs=1, in_train_mode=in_train_mode))
    assert ("is trained in eval mode" in run.said, "(net.3) is off" in run.said) == (not in_train_mode,) * 2
