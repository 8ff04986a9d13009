"""Guarantee 6: no path through the code loses a checkpoint or logged history."""

import os
import shutil
import signal
import sys

import psutil
import pytest

from tests import exact
from tests.harness import ROOT, until
from tests.launch.helpers import free_port
from tests.oracle import Plain, arguments, layout

pytestmark = pytest.mark.slow

EVERY_STEP = [*arguments(epochs=3), "checkpoint.every_n_steps=1", "checkpoint.keep=20"]
STEPS = [str(step) for step in range(1, 16)]


def stop_in(step):
    return {"env": {"TOY_FAULT": f"SIGTERM:{step - 1}:0"}, "expect": 143}


def meddling(action, step=4):
    """A callback that does something to the run's files after that step."""
    return [f"+callbacks.meddle={{_target_:meddling.{action},step:{step}}}"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def stopped_once(module_app):
    return module_app.train(*EVERY_STEP, "checkpoint.monitor=val/loss", **stop_in(13)).path


@pytest.fixture
def stopped(app, stopped_once):
    """A run of 15 steps that was stopped after step 13, with a checkpoint of each."""
    shutil.copytree(stopped_once, app.cwd / "run")
    return app["run"]


# Two faults at once


@pytest.mark.parametrize("dies", [0, 1], ids=["node 0 dies", "its own node dies"])
def test_a_node_that_dies_while_a_failed_rank_is_ended(app, dies):
    job = [*EVERY_STEP, "run_dir=run", "trainer.num_nodes=2", "launcher.master_addr=127.0.0.1"]
    job += [f"launcher.master_port={free_port()}", *meddling("RaiseAndWaitForLeave")]
    nodes = [app.start(*job, f"launcher.node_rank={number}") for number in range(2)]
    until((app.cwd / "ready").exists)
    # Node 0's agent cannot answer, so node 1's stays in the middle of ending its rank.
    os.kill(nodes[0].pid, signal.SIGSTOP)
    (app.cwd / "leave").touch()
    until(lambda: "planted fault" in (app.cwd / "run/logs/rank-1.log").read_text())
    if dies == 0:
        psutil.Process(nodes[0].pid).kill()
    else:
        until(lambda: psutil.Process(nodes[1].pid).status() == psutil.STATUS_SLEEPING)
        os.killpg(nodes[1].pid, signal.SIGKILL)
        os.kill(nodes[0].pid, signal.SIGCONT)
    survivor = nodes[1 - dies].wait(1)
    assert "planted fault" in survivor.err
    assert "died or lost its network" in survivor.err
    assert app["run"].checkpoint()["global_step"] == 3
    if dies == 1:
        assert "Traceback" in survivor.err
        assert "planted fault" in app["run"].result["error"]
    assert Plain(epochs=3).gap(app.train(*EVERY_STEP)) < 1e-9


def test_a_job_whose_folder_is_renamed_never_writes_into_another_of_that_name(app):
    own = "+callbacks.own={_target_:pytorch_lightning.callbacks.ModelCheckpoint,every_n_train_steps:1}"
    first = app.start(*EVERY_STEP, "run_dir=run", own, *meddling("WaitForLeave"))
    until((app.cwd / "ready").exists)
    (app.cwd / "run").rename(app.cwd / "renamed")
    second = app.train(*arguments(lr=0.01))
    before = contents(second.path)
    (app.cwd / "leave").touch()
    assert "run was moved to renamed" in first.wait(1).err
    assert "run_dir=renamed" in first.out
    assert contents(second.path) == before
    assert app["renamed"].checkpoint()["global_step"] == app["renamed"].result["global_step"] >= 4
    run = app.train(*EVERY_STEP, into="renamed")
    assert Plain(epochs=3).gap(run) < 1e-9
    assert [row["step"] for row in run.rows] == STEPS


# Checkpoints


@pytest.mark.parametrize("how", ["deleted", "emptied", "a dangling link"])
@pytest.mark.parametrize("release", ["this", "the first"])
def test_missing_checkpoints_are_refused_and_nothing_changes(app, stopped, how, release):
    task = EVERY_STEP
    if release == "the first":
        shutil.rmtree(stopped.path)
        shutil.copytree(ROOT / "tests" / "stored" / "format-1", stopped.path)
        (stopped.path / "logs").mkdir()
        (stopped.path / ".lock").touch()
        task = arguments(schedule="cosine", epochs=3)
    shutil.rmtree(folder := stopped.path / "checkpoints")
    if how == "emptied":
        folder.mkdir()
    elif how == "a dangling link":
        folder.symlink_to("/no/such/disk")
    before = contents(stopped.path)
    assert "run/checkpoints" in app.refused(*task, "run_dir=run")
    assert contents(stopped.path) == before


def test_a_copy_stands_in_for_missing_checkpoints(app, stopped):
    (stopped.path / "checkpoints").rename(app.cwd / "copies")
    run = app.train(*EVERY_STEP, "ckpt_path=copies/step-00000011.ckpt")
    assert Plain(epochs=3).gap(run) < 1e-9
    assert [row["step"] for row in run.rows] == STEPS


def test_a_run_that_dies_before_its_first_checkpoint_begins_again_and_keeps_its_rows(app):
    rows = app.train(*arguments(), env={"TOY_FAULT": "SIGKILL:3:0"}, expect=1).path.joinpath("metrics.csv").read_text()
    run = app.train(*arguments())
    assert "earlier rows are in run/set-aside/metrics-1.csv" in run.said
    assert (run.path / "set-aside" / "metrics-1.csv").read_text() == rows


@pytest.mark.parametrize("crash_in", [5, 7], ids=["before its first save", "after some"])
def test_a_rewind_holds_across_a_crash(app, stopped, crash_in):
    old = {path.name: path.read_bytes() for path in stopped.path.glob("checkpoints/*")}
    rewind = [*EVERY_STEP, "checkpoint.monitor=val/loss", "ckpt_path=run/checkpoints/step-00000004.ckpt"]
    app.train(*rewind, env={"TOY_FAULT": f"SIGKILL:{crash_in - 1}:0"}, expect=1)
    run = app.train(*rewind)
    assert f"continuing from step {crash_in - 1} " in run.said
    assert Plain(epochs=3).gap(run) < 1e-9
    assert [row["step"] for row in run.rows] == STEPS
    aside = {path.name: path.read_bytes() for path in run.path.glob("checkpoints/set-aside-1/*")}
    assert aside == {name: content for name, content in old.items() if not "step-" < name <= "step-00000004.ckpt"}
    abandoned_rows = (run.path / "set-aside" / "metrics-1.csv").read_text().splitlines()
    assert [line.partition(",")[0] for line in abandoned_rows] == ["step", *STEPS[4:13]]
    scores = run.curve("val/loss")
    assert run.checkpoint("best")["global_step"] == min(scores, key=scores.get)
    app.run("command=evaluate", "ckpt_path=run/checkpoints/set-aside-1/last.ckpt", "run_dir=scored")
    assert app["scored"].json("evaluate-val")["global_step"] == 13


def test_a_finished_run_can_be_rewound(app, stopped):
    app.train(*EVERY_STEP)
    assert "continuing from step 9" in app.train(*EVERY_STEP, "ckpt_path=run/checkpoints/step-00000009.ckpt").said
    assert "new run_dir" in app.refused(*EVERY_STEP, "run_dir=run", "ckpt_path=run/checkpoints/set-aside-1/last.ckpt")


def test_a_last_checkpoint_that_is_older_gives_way_to_the_newest(app, stopped):
    shutil.copy(stopped.path / "checkpoints/step-00000006.ckpt", stopped.path / "checkpoints/last.ckpt")
    said = app.train(*EVERY_STEP).said
    assert "last.ckpt in run/checkpoints is older than step-00000013.ckpt" in said
    assert "continuing from step 13" in said


def test_the_best_checkpoint_of_another_metric_is_kept(app, stopped):
    best = (stopped.path / "checkpoints" / "best.ckpt").read_bytes()
    run = app.train(*EVERY_STEP, "checkpoint.monitor=train/loss")
    assert (run.path / "checkpoints" / "set-aside-1" / "best.ckpt").read_bytes() == best


def test_a_job_loads_its_own_python_objects_when_it_restarts(app):
    task = [*arguments(model="modules.Pickling"), "checkpoint.every_n_steps=2", "launcher.max_restarts=2"]
    run = app.train(*task, *layout("2"), env={"TOY_FAULT": "raise:5:1"})
    assert run.said.index("holds Python objects") < run.said.index("planted fault")
    assert "continuing from step 4" in run.said
    assert run.curve("train/loss") == pytest.approx(Plain().losses)


def test_a_requeued_job_does_too_but_no_other_job_and_no_copy(app):
    task, job = arguments(model="modules.Pickling"), {"SUBMITIT_LOCAL_JOB_ID": 7}
    app.train(*task, env=job | {"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    shutil.copytree(app.cwd / "run", app.cwd / "copy")
    assert "trust_checkpoint=true" in app.refused(*task, "run_dir=copy", env=job)
    assert "trust_checkpoint=true" in app.refused(*task, "run_dir=run", env={"SUBMITIT_LOCAL_JOB_ID": 8})
    assert "continuing from step 3" in app.train(*task, env=job).said


# History


@pytest.fixture(scope="module")
def alone(module_app):
    return exact.logged(module_app.train(*EVERY_STEP, into="alone"))


@pytest.mark.parametrize(
    ("save", "kept", "warns"),
    [
        (lambda text: text.replace(b",", b";"), STEPS[13:], True),
        (lambda text: text.rstrip(), STEPS, False),
        (lambda text: text.replace(b"\n5,", b"\n" + b"\0" * 200_000 + b"\n5,"), STEPS, True),
        (lambda text: text.decode().encode("utf-16"), STEPS[13:], True),
    ],
    ids=["semicolons", "no last newline", "NULs", "UTF-16"],
)
def test_history_that_was_saved_another_way_is_kept_or_set_aside(app, stopped, alone, save, kept, warns):
    file = stopped.path / "metrics.csv"
    file.write_bytes(content := save(file.read_bytes()))
    run = app.train(*EVERY_STEP)
    assert exact.logged(run) == [row for row in alone if row["step"] in kept]
    assert ("cannot be read in full" in run.said) == warns
    assert [path.read_bytes() for path in run.path.glob("set-aside/*")] == [content] * warns


@pytest.mark.parametrize("action", ["WindowsLineEnds", "SaveStaleCopy"])
def test_history_that_is_rewritten_during_the_run_loses_no_row(app, alone, action):
    run = app.train(*EVERY_STEP, *meddling(action))
    assert exact.logged(run) == alone
    assert "another program rewrote run/metrics.csv" in run.said


def test_a_metric_whose_name_holds_a_line_break(app):
    task = [*arguments(), *meddling("LogOddNames")]
    app.train(*task, **stop_in(6))
    run = app.train(*task)
    assert [row["step"] for row in run.rows] == STEPS[:10]
    assert run.curve("a\rb") == run.curve("c\nd") == {5: 1}
    report = app.run("command=report", "run_dir=run", "format=json")
    assert (r'"a\rb"' in report.out, "damaged" in report.text) == (True, False)


@pytest.mark.parametrize(
    ("action", "cause"),
    [("MoveHistory", "was moved or deleted"), ("MakeHistoryReadOnly", "Permission denied")],
)
@pytest.mark.parametrize("shape", ["1", "2"])
def test_a_log_that_cannot_be_written_saves_the_run_first(app, action, cause, shape):
    task = [*arguments(epochs=3), *layout(shape)]
    run = app.train(*task, *meddling(action), expect=1)
    assert cause in run.result["error"]
    assert "Free some space" not in run.said
    assert run.checkpoint()["global_step"] == run.result["global_step"] >= 4
    if action == "MoveHistory":
        (app.cwd / "moved.csv").rename(run.path / "metrics.csv")
    run = app.train(*task)
    assert Plain(epochs=3).gap(run) < 1e-9
    assert run.curve("train/loss") == pytest.approx(Plain(epochs=3).losses)


def test_a_log_that_fails_in_the_last_step_is_completed_by_the_same_command(app):
    run = app.train(*arguments(), *meddling("MakeHistoryReadOnly", step=10), expect=1)
    assert run.checkpoint()["global_step"] == 10
    assert app.train(*arguments()).curve("train/loss") == pytest.approx(Plain().losses)


# Messages


def test_a_new_run_on_a_full_disk_names_the_path(app):
    """No file may grow, from the moment at which the command has loaded."""
    limited = "import meddling, sys; sys.exit(meddling.run_without_room(sys.argv[1:]))"
    started = app.shell(
        "bash", "-c", '"$@" 2>&1 | cat', "-", sys.executable, "-c", limited, *arguments(), "run_dir=run"
    )
    assert "error: cannot write to run: File too large" in started.wait().text
    assert ("None" in started.text, "Traceback" in started.text) == (False, False)


@pytest.mark.parametrize(("every", "words"), [(20, "No checkpoint has been saved yet"), (2, "of step 2, is untouched")])
def test_a_loss_that_is_not_finite_tells_the_truth_about_checkpoints(app, every, words):
    run = app.train(*arguments(), f"checkpoint.every_n_steps={every}", env={"TOY_FAULT": "nan:2:0"}, expect=1)
    assert words in run.result["error"]
