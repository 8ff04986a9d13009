"""The recipes, from the command line."""

import math
import os
import pty
import re
import subprocess
from collections import Counter
from contextlib import suppress

import pytest

from tests.harness import COMMAND
from tests.oracle import layout
from trainer_app.recipes.text import python_manual


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_headline_command_learns_and_says_little(app):
    env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": None}
    started = app.shell(*COMMAND, "trainer.devices=4", "trainer.num_nodes=2", env=env).wait(seconds=380)
    (folder,) = app.cwd.glob("outputs/gpt/*")
    run, text = app[folder], python_manual().encode()
    entropy = -sum(n / len(text) * math.log(n / len(text)) for n in Counter(text).values())
    assert run.result["metrics"]["val/loss"] < entropy - 0.5
    assert (run.plan["world_size"], run.plan["global_batch_size"], run.result["status"]) == (8, 64, "finished")
    assert {"config.yaml", "plan.json", "result.json", "metrics.csv", "checkpoints", "logs"} <= set(os.listdir(folder))
    assert len(os.listdir(folder / "logs")) == 8
    assert started.err == ""
    known = r"Rehearsing|No other node|  by |layout|batch|data|model|run|step|A sample|  \||result|metrics"
    assert [line for line in started.out.splitlines() if not re.match(known, line)] == []
    assert "gpt" in app.run("command=report").out


@pytest.mark.slow
def test_a_terminal_gets_one_bar(app):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "trainer.max_steps=12", "model.sample_bytes=0"]
    process = subprocess.Popen(command, cwd=app.cwd, env=app.env(), stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert process.wait(60) == 0
    screen = [line.rpartition("\r\x1b[K")[2] for line in shown.decode().split("\r\n")]
    assert "step 12 of 12 |" in shown.decode()
    assert [line.split()[0] for line in screen if line] == [
        "layout",
        "batch",
        "data",
        "model",
        "run",
        "result",
        "metrics",
    ]


def test_the_users_text_may_move_between_starts_and_is_scored_from_there(app):
    (app.cwd / "a.txt").write_text(python_manual()[:30_000])
    app.train("data.path=a.txt", "trainer.max_steps=3", "data.global_batch_size=8")
    (app.cwd / "a.txt").rename(app.cwd / "b.txt")
    run = app.train("data.path=b.txt", "trainer.max_steps=5")
    assert "continuing from step 3" in run.said
    (app.cwd / "b.txt").rename(app.cwd / "c.txt")
    app.run("command=evaluate", "run_dir=run", "data.path=c.txt", *layout("3"))
    assert run.json("evaluate-val")["metrics"]["val/loss"] == pytest.approx(run.result["metrics"]["val/loss"], abs=1e-5)


def test_a_corrupt_image_is_named_without_a_traceback(app):
    from PIL import Image

    for name in "cat", "dog":
        (app.cwd / "pets" / name).mkdir(parents=True)
        for number in range(10):
            Image.new("L", (9, 9), number).save(app.cwd / "pets" / name / f"é {number}.PNG")
    (app.cwd / "pets" / "dog" / "é 3.PNG").write_bytes(b"not a picture")
    task = ["experiment=images", "data.path=pets", "data.num_workers=1", "data.test_fraction=0", "trainer.max_epochs=1"]
    said = app.train(*task, *layout("2"), expect=1).said
    assert ("é 3.PNG" in said, "Traceback" in said) == (True, False)


@pytest.mark.slow
def test_digits_on_two_nodes(app):
    assert app.train("experiment=digits", *layout("2x2"), seconds=220).result["metrics"]["val/acc"] > 0.97


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_fine_tune_learns_alike_on_one_rank_and_two(app):
    task = ["experiment=finetune", "model.dropout=0", "data.passage_bytes=128", "data.max_held_out=16"]
    task += ["trainer.max_steps=6", "trainer.log_every_n_steps=1", "trainer.val_check_interval=1"]
    one, two = (app.train(*task, *layout(shape), into=shape, seconds=420) for shape in ("1", "2"))
    assert two.curve("train/loss") == pytest.approx(one.curve("train/loss"), abs=1e-3)
    assert two.curve("val/loss")[6] < two.curve("val/loss")[1]
    from transformers import AutoModelForCausalLM

    assert AutoModelForCausalLM.from_pretrained(two.path / "model").config.model_type == "gpt2"


@pytest.mark.slow
def test_workers_load_under_a_tmpdir_too_long_for_a_socket(app):
    folder = app.cwd / ("long" * 25)
    folder.mkdir()
    task = ["data.num_workers=1", "trainer.max_steps=1", "data.max_held_out=4", "model.sample_bytes=0"]
    started = app.shell(*COMMAND, *task, env={"TMPDIR": folder})  # A forked command keeps an earlier one.
    assert "finished at step 1" in started.wait().out
