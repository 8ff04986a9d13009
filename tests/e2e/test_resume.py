"""Guarantee 3."""

import json
import shutil
import sys

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch

from tests.harness import ROOT
from tests.oracle import Plain, arguments, layout
from tests.project import toy
from tests.project.toy import recorded
from trainer_app.data.order import Shuffled

HARD = [
    *arguments(model="modules.Scoring", epochs=3, dropout=0.3, schedule="cosine"),
    "+data.train_dataset.noise=0.1",
    "trainer.precision=32-true",
    "trainer.val_check_interval=3",
    "checkpoint.monitor=val/loss",
    "+callbacks.count._target_=modules.Counter",
    *layout("3a2"),
]


def stop_after(step, rank=0):
    return {"env": {"TOY_FAULT": f"SIGTERM:{step - 1}:{rank}"}, "expect": 143}


def steady(rows):
    return [
        {name: pytest.approx(float(v), rel=1e-6) for name, v in row.items() if v and "perf/" not in name}
        for row in rows
    ]


@pytest.fixture(scope="module")
def alone(module_app):
    return module_app.train(*HARD)


@pytest.mark.parametrize("stops", [[1, 4], [5, 6], [8, 9, 14]], ids=["mid-epoch", "epoch's end", "around validation"])
def test_resume_is_bit_for_bit(app, alone, stops):
    for step in stops:
        run = app.train(*HARD, f"data.num_workers={step % 2}", **stop_after(step, rank=step % 3))
        assert (run.result["status"], run.result["global_step"]) == ("stopped", step)
    run = app.train(*HARD)
    assert run.weights.equal(alone.weights)
    assert run.result["metrics"] == pytest.approx(alone.result["metrics"], rel=1e-6)
    assert [{name: float(v) for name, v in row.items() if v and "perf/" not in name} for row in run.rows] == steady(
        alone.rows
    )
    assert run.checkpoint("best")["global_step"] == alone.checkpoint("best")["global_step"]


def test_best_is_the_checkpoint_with_the_best_score(alone):
    curve = alone.curve("val/loss")
    assert alone.checkpoint("best")["global_step"] == min(curve, key=curve.get)


def test_a_stop_during_validation(app):
    task = [*arguments(model="modules.SignalledInValidation", schedule="plateau", epochs=4), *layout("2")]
    assert app.train(*task, env={"TOY_FAULT": "SIGTERM:10:1"}, expect=143).result["global_step"] == 10
    assert Plain(schedule="plateau", epochs=4).gap(app.train(*task)) < 1e-9


def test_from_four_ranks_to_three_to_one(app):
    task = arguments(model="modules.Scoring", schedule="cosine", epochs=3)
    app.train(*task, *layout("2x2"), **stop_after(4, rank=3))
    app.train(*task, *layout("3a2"), **stop_after(7))
    run = app.train(*task)
    assert Plain(schedule="cosine", epochs=3).gap(run) < 1e-9
    assert [row["step"] for row in run.rows] == [str(step) for step in range(1, 16)]
    assert list(run.curve("train/metric").values()) == pytest.approx([24.5] * 3)
    assert [(start["step"], start["devices"]) for start in run.plan["starts"]] == [(0, 2), (4, 3), (7, 1)]


def test_a_derived_global_batch_is_kept_on_twice_the_ranks(app):
    task = [*arguments(batch=None), "data.per_device_batch_size=6"]
    app.train(*task, *layout("2"), **stop_after(3))
    assert Plain(batch=12).gap(app.train(*task, *layout("4"))) < 1e-9


def test_a_finished_run_is_left_alone_until_its_length_is_raised(app):
    task = arguments(epochs=None, schedule="epoch")
    run = app.train(*task, "trainer.max_steps=7")
    files = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file() and path.name != ".lock"}
    assert "already finished" in app.train(*task, "trainer.max_steps=7", *layout("2")).said
    assert "already finished" in app.train(*task, "trainer.max_steps=5").said
    assert all(path.read_bytes() == content for path, content in files.items())
    assert Plain(epochs=None, steps=13, schedule="epoch").gap(app.train(*task, "trainer.max_steps=13")) < 1e-9


def test_a_new_length_reshapes_the_schedule(app):
    task = arguments(epochs=None, schedule="cosine")
    app.train(*task, "trainer.max_steps=6")
    run = app.train(*task, "trainer.max_steps=20", **stop_after(10))
    assert run.checkpoint()["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.025)


@pytest.fixture(scope="module")
def stopped_once(module_app):
    return module_app.train(*arguments(), "checkpoint.every_n_steps=2", into="stopped", **stop_after(7)).path


@pytest.fixture
def stopped(app, stopped_once):
    """A run stopped after step 7, with checkpoints of steps 6 and 7."""
    shutil.copytree(stopped_once, app.cwd / "run")
    return app["run"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("+model.lr=0.01", "model.lr was <not set> and is now 0.01"),
        ("seed=1", "seed was 0 and is now 1"),
        ("data.global_batch_size=10", "data.global_batch_size was 12 and is now 10"),
        ("data.train_dataset.size=51", "data.train_dataset.size was 50"),
        ("freeze=[net.1]", "freeze was []"),
        ("trainer.gradient_clip_val=1", "trainer.gradient_clip_val was null"),
    ],
)
def test_a_change_to_what_is_trained_is_refused_by_name(app, stopped, change, words):
    before = stopped.result
    assert words in app.refused(*arguments(), "run_dir=run", change)
    assert stopped.result == before


def test_a_data_set_of_another_length_is_refused(app):
    task = [each for each in arguments() if "train_dataset" not in each] + [
        "+data.train_dataset._target_=sources.Sized"
    ]
    before = app.train(*task, env={"SIZE": 50, "TOY_FAULT": "SIGTERM:2:0"}, expect=143).result
    assert "length of data.train_dataset was 50 and is now 49" in app.refused(*task, "run_dir=run", env={"SIZE": 49})
    assert app["run"].result == before


def test_ckpt_path_branches_off_with_a_new_learning_rate(app, stopped):
    task = [*arguments(lr=0.01), f"ckpt_path={stopped.path}/checkpoints/step-00000006.ckpt"]
    app.train(*task, into="branch", **stop_after(8))
    run = app.train(*task, into="branch")
    assert list(run.curve("train/loss")) == [7, 8, 9, 10]
    assert run.checkpoint()["optimizer_states"][0]["param_groups"][0]["lr"] == 0.01


def damage(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"data/0") + 200] ^= 0xFF
    path.write_bytes(content)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(app, stopped):
    checkpoints = stopped.path / "checkpoints"
    assert sorted(path.name for path in checkpoints.iterdir()) == [
        "last.ckpt",
        "step-00000006.ckpt",
        "step-00000007.ckpt",
    ]
    damage(checkpoints / "last.ckpt")
    (checkpoints / "step-00000007.ckpt").write_bytes(b"cut")
    run = app.train(*arguments())
    assert "warning: last.ckpt and step-00000007.ckpt" in run.said
    assert Plain().gap(run) < 1e-9
    assert [row["step"] for row in run.rows] == [str(step) for step in range(1, 11)]


def test_with_no_whole_checkpoint_the_run_does_not_start_over(app, stopped):
    for path in (stopped.path / "checkpoints").iterdir():
        damage(path)
    assert "every checkpoint" in app.refused(*arguments(), "run_dir=run")


def test_folders_that_are_not_ours_to_use_are_left_untouched(app, stopped):
    (stopped.path / "plan.json").write_text(json.dumps(stopped.plan | {"format_version": 99}))
    assert "format 99" in app.refused(*arguments(), "run_dir=run")
    (app.cwd / "thesis").mkdir()
    (app.cwd / "thesis" / "config.yaml").write_text("mine: true")
    assert "is not a run" in app.refused(*arguments(), "run_dir=thesis")
    assert "is a file" in app.refused(*arguments(), "run_dir=thesis/config.yaml")


def test_a_run_folder_of_format_1_continues(app):
    """tests/stored/format-1 was written by the first release. Never write it again."""
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", app.cwd / "run")
    run = app.train(*arguments(schedule="cosine", epochs=3), *layout("2"))
    assert "continuing from step 7" in run.said
    assert Plain(schedule="cosine", epochs=3).gap(run) < 1e-9
    assert len(run.rows) == 15


def test_a_checkpoint_opens_without_this_package(app, stopped):
    script = (
        "import sys; sys.modules['trainer_app'] = None; import toy\n"
        "print(toy.Net.load_from_checkpoint('run/checkpoints/last.ckpt', weights_only=True).hparams.width)"
    )
    assert app.shell(sys.executable, "-c", script).wait().out == "16\n"


def test_hyperparameters_that_are_not_plain_are_left_out(app):
    task = [*arguments(model="modules.Holding"), "+model.head._target_=torch.nn.Identity", "+model.sizes={a:[1,2]}"]
    assert "not plain data: head" in app.train(*task, **stop_after(7)).said
    checkpoint = app.train(*task).checkpoint()
    assert (checkpoint["hyper_parameters"]["sizes"], checkpoint["epochs_begun"]) == ({"a": [1, 2]}, 2)


def test_nothing_is_unpickled_without_leave(app):
    task = arguments(model="modules.Pickling")
    assert "trust_checkpoint=true" in app.train(*task, **stop_after(2)).said
    assert "trust_checkpoint=true" in app.refused(*task, "run_dir=run")
    assert "continuing from step 2" in app.train(*task, "trust_checkpoint=true").said


def test_the_scaler_is_restored_and_an_overflow_is_no_error(app):
    task = [*arguments(model="modules.Overflowing"), "trainer.precision=16-mixed", *layout("2a2")]
    alone = app.train(*task, into="alone")
    app.train(*task, **stop_after(4))
    assert app.train(*task).weights.equal(alone.weights)
    assert alone.checkpoint()["MixedPrecision"]["scale"] < 65536


def test_resuming_deep_in_a_billion_samples_loads_none_before(app):
    task = [*arguments(val=None, epochs=1), "data.train_dataset._target_=sources.Endless", "data.num_workers=auto"]
    run, deep = app.train(*task, **stop_after(1)), 80_000_000
    checkpoint = run.checkpoint()
    checkpoint["global_step"] = deep
    checkpoint["trainer_app"]["position"].update(step=deep, index=deep, samples=deep * 12)
    torch.save(checkpoint, run.path / "checkpoints" / "last.ckpt")
    (app.cwd / "loaded.0.jsonl").unlink()
    app.train(*task, **stop_after(deep + 1))
    order = Shuffled(10**9, 0, 0)
    assert (
        set(order[deep * 12 : deep * 12 + 12])
        <= set(recorded(app.cwd, "loaded"))
        <= set(order[deep * 12 : deep * 12 + 200])
    )


@pytest.mark.filterwarnings("ignore")
def test_a_stock_lightning_checkpoint_continues(app):
    options = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", precision="64-true", limit_val_batches=0, **options)
    torch.manual_seed(0)
    trainer.fit(toy.Net(schedule="step"), torch.utils.data.DataLoader(toy.Points(), batch_size=12))
    trainer.save_checkpoint(app.cwd / "stock.ckpt", weights_only=False)
    run = app.train(*arguments(schedule="step"), "ckpt_path=stock.ckpt", "data.shuffle=false", *layout("2"))
    assert "cannot be exact" in run.said
    assert Plain(schedule="step", order=lambda _: list(range(50))).gap(run) < 1e-9


@pytest.mark.parametrize("form", ["ours", "lightning", "bare", "module.", "_orig_mod.", "safetensors"])
def test_init_from_takes_only_the_weights(app, stopped, form):
    state, path = stopped.checkpoint()["state_dict"], app.cwd / "weights.pt"
    if form == "ours":
        path = stopped.path / "checkpoints" / "last.ckpt"
    elif form == "safetensors":
        safetensors.torch.save_file(state, path := path.with_suffix(".safetensors"))
    elif form == "lightning":
        torch.save({"state_dict": state, "epoch": 3}, path)
    else:
        torch.save({name.removeprefix("net.") if form == "bare" else form + name: v for name, v in state.items()}, path)
    run = app.train(*arguments(epochs=1), f"init_from={path}", "freeze=[net.1]", into="new")
    new = run.checkpoint()
    assert (new["global_step"], "4 of 4 tensors" in run.said) == (5, True)
    assert new["state_dict"]["net.1.weight"].equal(state["net.1.weight"])
    assert not new["state_dict"]["net.4.weight"].equal(state["net.4.weight"])


def test_init_from_lists_what_does_not_fit(app):
    torch.save({"net.1.bias": torch.zeros(16), "net.4.bias": torch.zeros(3), "other": torch.zeros(1)}, app.cwd / "a.pt")
    said = app.train(*arguments(), "init_from=a.pt").said
    for line in "missing: net.1.weight, net.4.weight", "unexpected: other", "misshapen: net.4.bias (3,) for (1,)":
        assert line in said
    torch.save({"other": torch.zeros(1)}, app.cwd / "b.pt")
    (app.cwd / "c.pt").write_text("notes")
    assert "no tensor that fits" in app.refused(*arguments(), "init_from=b.pt")
    assert "not a checkpoint" in app.refused(*arguments(), "init_from=c.pt")
    assert "init_from=d.pt is not a file" in app.refused(*arguments(), "init_from=d.pt")
    assert "init_from" in app.refused(*arguments(), "ckpt_path=a.pt")
    assert "net.9, which matches no parameter" in app.refused(*arguments(), "freeze=[net.9]")
