"""command=verify passes what is the same run, and names the one cause in what is not."""

import os
import re
import signal
import socket

import pytest

from tests.oracle import arguments, layout
from tests.project.toy import recorded

WORDS = {
    "norm": "BatchNorm",
    "dropout": "dropout",
    "summed": "a summed loss",
    "tokens": "a token mean",
    "mixing": "a loss that mixes samples",
    "step": "randomness outside our seeds, in the training step",
    "data": "randomness outside our seeds, in the data",
    "start": "randomness outside our seeds, in the initial weights",
    "state": "state that is kept outside the checkpoint",
    "noise": "training_step draws random numbers",
    "rate": "the learning rate depends",
    "shards": "the iterable",
}
TOKENS = "data.train_dataset.tokens=9"
BF16 = "trainer.precision=bf16-mixed"


def task(model="Sound", *more, **options):
    toy = arguments(model=f"flawed.{model}", val=0, **options)
    return ["command=verify", *toy, "trainer.precision=32-true", *more]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def causes(said):
    found = re.findall(r"Likely cause: (.*)", said)
    return [next((kind for kind, words in WORDS.items() if line.startswith(words)), line) for line in found]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shape", "expected", "named"),
    [
        (task(norm=True), "2", ["norm"], "BatchNorm (net.0)"),
        (task(dropout=0.1), "1a2", ["dropout"], "dropout (net.3)"),
        (task("FunctionalDropout"), "1a2", ["dropout"], "step 1"),
        (task("Summed"), "2", ["summed"], "step 1"),
        (task("Summed", dropout=0.1, norm=True), "1a2", ["norm", "dropout", "summed"], "step 1"),
        (task("Sound", TOKENS), "1a3", ["tokens"], '"weight": count'),
        (task("Sound", TOKENS, BF16, size=4000, batch=1000), "1a2", ["tokens"], "weight"),
        (task("Contrastive"), "1a2", ["mixing"], "step 1"),
        (task("Centered"), "1a2", ["mixing"], "step 1"),
        (task("Noisy"), "1a2", ["noise"], "__getitem__"),
        (task("Unseeded"), "1", ["step"], "two starts"),
        (task("OwnGenerator"), "1a2", ["step"], "(draws)"),
        (task("UnseededStart"), "1", ["start"], "net.1.bias"),
        (task("Sound", "data.train_dataset._target_=flawed.UnseededPoints"), "1a2", ["data"], "other content"),
        (task("Forgetful"), "1a2", ["state"], "(ramp)"),
        (task("ScaledRate"), "2", ["rate"], "the update of"),
        (
            task("Sound", "data.train_dataset._target_=flawed.Stream", "+data.train_dataset.shards=true"),
            "2",
            ["shards"],
            "step 1",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value) if len(value) < 4 else value[2][22:],
)
def test_each_flaw_is_caught_and_no_other_is_named(app, command, shape, expected, named):
    said = app.run(*command, *layout(shape), expect=1).err
    assert causes(said) == expected, said
    assert named in said
    assert re.search(r"first differ in step \d.*(gradient|update) of (idle|net\.\d\.\w+) differs", said, re.DOTALL)
    assert re.search(r"first differ in step (\d)", said)[1] == ("3" if expected == ["state"] else "1")


@pytest.mark.parametrize(
    ("command", "shape"),
    [
        (task("Sound", TOKENS, "+model.tokens=true", "+data.train_dataset.noise=0.1", "data.num_workers=1"), "3a2"),
        (task("Sound", BF16), "1a3"),
        slow(task("Sound", "trainer.precision=16-mixed"), "1a3"),
        (task("Ramping"), "1a2"),
        (task("Mindful", size=14), "1a2"),  # the stop falls on an epoch's end, after a short step
        slow(task("Manual"), "2"),
        slow(task("Sound", "data.train_dataset._target_=flawed.Stream"), "2"),
    ],
    ids=["tokens", "bf16", "fp16", "attribute", "state", "manual", "stream"],
)
def test_a_sound_module_passes(app, command, shape):
    said = app.run(*command, *layout(shape)).out
    assert "result   the same run" in said
    assert "bit for bit" in said
    assert "limit" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        [],
        ["experiment=digits"],
        [BF16],
        ["experiment=digits", BF16],
        ["experiment=finetune", "model.dropout=0", "data.passage_bytes=128", "data.global_batch_size=4"],
    ],
    ids=lambda recipe: " ".join(recipe) or "gpt",
)
@pytest.mark.timeout(900)
def test_the_recipes_pass(app, recipe):
    said = app.run("command=verify", *recipe, "trainer.devices=2", seconds=850).out
    assert "result   the same run" in said
    assert "limit" not in said


def test_one_process_says_what_was_not_compared(app):
    said = app.run(*task("Summed")).out
    assert "no other layout was compared" in said
    assert "another layout may differ: a summed loss" in said
    assert "bit for bit" in said


def test_the_reference_takes_the_layouts_global_batch_and_accumulates_if_it_must(app):
    said = app.run(*task("Cramped", batch=None), "data.per_device_batch_size=4", *layout("1a5")).out
    assert "one process · 20 per step = 1 rank × 4 microbatches × 5, since the whole step does not fit" in said
    assert "result   the same run" in said


def test_a_run_of_one_step_is_not_resumed(app):
    assert "not compared: the run ends before" in app.run(*task(), "trainer.max_steps=1", *layout("1a2")).out


def test_it_keeps_the_runs_length_and_leaves_nothing_behind(app, tmp_path):
    run = app.train(*task("Scheduled")[1:], "trainer.max_epochs=1")
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    (temporary := tmp_path / "tmp").mkdir()
    saver = "+callbacks.own={_target_:pytorch_lightning.callbacks.ModelCheckpoint,dirpath:run,every_n_train_steps:1}"
    more = ["trainer.max_epochs=200", "run_dir=run", "logger=wandb", "ckpt_path=run/checkpoints/last.ckpt", saver]
    said = app.run(*task("Scheduled"), *more, *layout("1a2"), env={"TMPDIR": temporary}).out
    assert "stopped after step 7" in said
    assert recorded(app.cwd, "length") == [5, 1000, 1000, 1000, 1000, 1000, 1000]
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before
    assert sorted(path.name for path in app.cwd.iterdir()) == ["length.0.jsonl", "run"]
    assert not list(temporary.glob("trainer_app*"))


def test_nodes_that_are_started_by_hand_all_hear_the_verdict(app):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = [*task("Summed"), "trainer.num_nodes=2", "launcher.master_addr=127.0.0.1", f"launcher.master_port={port}"]
    for node in [app.start(*job, f"launcher.node_rank={number}") for number in range(2)]:
        assert causes(node.wait(1).err) == ["summed"]


def test_a_signal_ends_it_without_a_verdict(app):
    started = app.start("command=verify", *arguments(), env={"TOY_DELAY": 0.3}).wait_for("batch")
    os.kill(started.pid, signal.SIGTERM)
    assert "result" not in started.wait(128 + signal.SIGTERM).out


def test_bad_input_is_refused(app):
    assert "nothing.ckpt is not a file" in app.refused(*task(), "ckpt_path=nothing.ckpt")
    assert "flawed has no Absent" in app.refused(*task("Absent"))
