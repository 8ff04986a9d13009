"""Bad input gets one message, exit 2 and no folder. Files work as users save them."""

import json
import sys

import pytest

from tests.oracle import Plain, arguments

OWN = ["model=custom", "model._target_=toy.Net"]
BAD = [
    (["data.batch_size=8"], "data.eval_batch_size or data.global_batch_size or data.per_device_batch_size"),
    (["trainer.device=2"], "trainer.devices"),
    (["+trainer.max_step=2"], "trainer.max_steps"),
    (["model.lrr=1"], "model.lr"),
    (["lr=1"], "unknown key lr"),
    (["trainer.limit_val_batches=2"], "+trainer.limit_val_batches"),
    (["launcher.partition=main"], "launcher=slurm"),
    (["+trainer.logger=false"], "logger=csv"),
    (["model=gtp"], "gpt2_small"),
    (["model=custom"], "model._target_ has no value"),
    (["name=a=b"], "Quote"),
    (["name=${nothing}"], "nothing"),
    (["command=fit"], "train, plan"),
    (["seed=abc"], "seed=abc is not valid"),
    (["model.lr=fast"], "model.lr=fast is not valid"),
    (["trainer.devices=0"], "trainer.devices=0"),
    (["trainer.devices=100000"], "1,024"),
    (["data.global_batch_size=-4"], "from 1"),
    (["trainer.strategy=deepspeed"], "cannot keep the guarantees"),
    (["trainer.devices=8", "data.global_batch_size=6"], "smaller than the 8 ranks"),
    (["trainer=gpu", "trainer.devices=64"], "64 GPUs"),
    (["trainer.max_steps=10", "model.warmup_steps=50"], "50 is longer than the run of 10"),
    (["trainer.max_epochs=1", "trainer.devices=2", "model.warmup_steps=5000"], "5000 is longer than the run"),
    (["data.path=nowhere"], "data.path"),
    (["model=custom", "model._target_=nothing.Net"], "there is no module nothing"),
    (["model=custom", "model._target_=toy.Nett"], "toy has no Nett"),
    (["model=custom", "model._target_=torch.nn.Identity"], "model=supervised"),
    ([*OWN, "+model.depth=3"], "unexpected keyword argument 'depth'"),
    ([*OWN, "data=custom"], "data.train_dataset is not set"),
    ([*OWN, "data=custom", "+data.train_dataset._target_=toy.Points"], "the batch size is not set"),
    ([*OWN, "data=custom", "+data.module._target_=toy.Points"], "not a LightningDataModule"),
    ([*OWN, "data=custom", "+data.module={_target_:sources.Unbatched}", "data.rebatch=true"], "batch_size=None"),
    (["data.rebatch=false"], "this data has none"),
    (["data.microbatches_per_step=2", "trainer.devices=3"], "fewer than the 3 ranks"),
    ([*arguments(), "+data.module._target_=sources.Module"], "both set"),
    (arguments(size=0), "data.train_dataset is empty"),
    ([*arguments(size=5), "data.drop_last=true"], "leaves no step of 12"),
    (
        [*arguments(val=None), "+data.val_dataset._target_=toy.Net"],
        "data.val_dataset is a Net, which is not a data set",
    ),
]


@pytest.mark.parametrize(("given", "words"), BAD, ids=[given[-1] for given, _ in BAD])
def test_refused(app, given, words):
    assert words in app.refused(*given)


@pytest.mark.parametrize("content", ["", "short"])
def test_a_text_that_is_empty_or_too_short(app, content):
    (app.cwd / "text.txt").write_text(content)
    assert "data.path" in app.refused("data.path=text.txt", "trainer.devices=2")


@pytest.mark.parametrize("code", ["1 / 0", "class Net:\n  def __init__(self):\n    1 / 0"], ids=["import", "init"])
def test_the_users_own_exception_keeps_its_traceback(app, code):
    (app.cwd / "mine.py").write_text(code)
    said = app.train("model=custom", "model._target_=mine.Net", "trainer.devices=2", expect=1).said
    assert (said.count("Traceback"), 'mine.py", line' in said, "ZeroDivisionError" in said) == (1, True, True)


MINE = """# @package _global_
defaults:
  - override /model: custom
  - override /data: custom

rows: 50
model: {_target_: toy.Net, lr: 5e-2}
data:
  train_dataset: {_target_: toy.Points, size: "${rows}"}
  global_batch_size: 12
trainer: {max_epochs: 2, precision: 64-true, limit_val_batches: 0, accelerator: CPU}
"""


def experiment(app, content, name="experiment/mine.yaml"):
    (path := app.cwd / "conf" / name).parent.mkdir(parents=True)
    path.write_bytes(content)
    return ["--config-dir", "conf", path.parent.name + "=" + path.stem]


@pytest.mark.parametrize(
    "content",
    [MINE.encode(), MINE.replace("\n", "\r\n").encode("utf-8-sig"), b"---\n" + MINE.encode()],
    ids=["clean", "notepad", "marker"],
)
def test_an_experiment_file(app, content):
    assert Plain().gap(app.train(*experiment(app, content))) < 1e-9


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (MINE.encode("utf-16"), "Save it as UTF-8"),
        (MINE.replace("  global", "\tglobal").encode(), "not valid YAML"),
        (MINE.replace("max_epochs", "max_epoch").encode(), "Did you mean trainer.max_epochs"),
        (MINE.partition("\n")[2].encode(), "# @package _global_"),
    ],
    ids=["utf-16", "tab", "typo", "no header"],
)
def test_a_flawed_experiment_file(app, content, words):
    assert words in app.refused(*experiment(app, content))


def test_a_file_named_like_ours_is_not_ignored_in_silence(app):
    assert "is hidden by the built-in" in app.refused(*experiment(app, b"lr: 1", "model/gpt.yaml"))


def test_plan_and_refusals_import_no_torch_and_write_nothing(app):
    script = (
        "import sys; sys.modules['torch'] = None; from trainer_app.__main__ import run\n"
        "assert run(['command=plan', 'format=json', 'trainer=gpu', 'trainer.devices=4', 'trainer.num_nodes=2']) == 0\n"
        "assert run(['data.batch_size=1']) == 2"
    )
    assert json.loads(app.shell(sys.executable, "-c", script).wait().out) == {
        "format_version": 1,
        "num_nodes": 2,
        "devices": 4,
        "world_size": 8,
        "global_batch_size": 64,
        "per_device_batch_size": None,
        "accumulate_grad_batches": None,
        "num_workers": {"train": None, "val": None, "test": None},
        "launcher": "rehearsal",
    }
    assert list(app.cwd.iterdir()) == []


def test_help_answers_what_people_ask(app):
    said = app.run("--help").out
    assert all(words in said for words in ("Per node", "0 loads in the rank's own process", "Leave it at auto"))


@pytest.mark.parametrize(
    "more", ["debug=default", "debug=anomaly", "+trainer.fast_dev_run=true", "+trainer.overfit_batches=2"]
)
def test_ways_to_debug(app, more):
    steps = {"+trainer.fast_dev_run=true": 1, "+trainer.overfit_batches=2": 4}.get(more, 5)
    assert app.train(*arguments(), more).result["global_step"] == steps
