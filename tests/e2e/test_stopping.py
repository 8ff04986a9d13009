"""Signals, crashes, hangs, bad numbers and full disks."""

import os
import shlex
import signal
import time

import psutil
import pytest

from tests.harness import until
from tests.oracle import Plain, arguments, layout
from tests.project.toy import recorded

SLOW = {"TOY_DELAY": 0.05}
LONG = arguments(epochs=10_000)


def under_way(app, *more, **options):
    started = app.start(*LONG, "run_dir=run", *more, **{"env": SLOW} | options)
    return started.wait_for("step 1 of")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
@pytest.mark.parametrize("whom", ["launcher", "all"])
def test_a_signal_saves_and_says_how_to_go_on(app, name, whom):
    started, number = under_way(app, *layout("2"), "data.num_workers=1"), getattr(signal, name)
    (os.kill if whom == "launcher" else os.killpg)(started.pid, number)
    started.wait(128 + number)
    result = app["run"].result
    assert (result["status"], result["error"], started.err) == ("stopped", None, "")
    assert Plain(steps=result["global_step"], epochs=None).gap(app["run"]) < 1e-9
    assert "continue python -m trainer_app" in started.out


def test_the_printed_command_continues_a_run_that_had_no_run_dir(app):
    stopped = app.run(*arguments(), "name=my run", *layout("2x2"), env={"TOY_FAULT": "SIGTERM:2:3"}, expect=143)
    command = shlex.split(stopped.out.splitlines()[-1])
    assert "continuing from step 3" in app.run(*command[4:]).out
    (folder,) = app.cwd.glob("outputs/*/*")
    assert Plain().gap(app[folder]) < 1e-9


def test_a_second_ctrl_c_ends_at_once(app):
    started = under_way(app, *layout("2"), env={"TOY_FAULT": "hang:1:1"})
    until((app.cwd / "fault-hang-1-1").exists)
    os.killpg(started.pid, signal.SIGINT)
    started.wait_for("Ctrl-C again")
    os.killpg(started.pid, signal.SIGINT)
    assert "not saved" in started.wait(130, seconds=15).out


def test_max_time_stops_with_exit_0(app):
    run = app.train(*LONG, "trainer.max_time=00:00:00:01", *layout("2"), env=SLOW)
    assert run.result["status"] == "stopped"
    assert run.checkpoint()["global_step"] == run.result["global_step"] > 0


def test_checkpoints_by_the_clock_and_keep(app):
    run = app.train(
        *arguments(), "checkpoint.every_n_minutes=0.001", "checkpoint.keep=3", *layout("2"), env={"TOY_DELAY": 0.07}
    )
    assert [path.name for path in sorted(run.path.glob("checkpoints/step-*"))] == [
        f"step-{n:08d}.ckpt" for n in (8, 9, 10)
    ]


@pytest.mark.parametrize("shape", ["3", "2x2"])
def test_one_ranks_exception_ends_all_and_shows_once(app, shape):
    run = app.train(*arguments(), *layout(shape), env={"TOY_FAULT": "raise:3:2"}, expect=1, seconds=40)
    assert (run.said.count("Traceback"), run.said.count("planted fault"), "rank 2 on" in run.said) == (1, 1, True)
    assert (run.result["status"], run.result["global_step"], "planted fault" in run.result["error"]) == (
        "failed",
        3,
        True,
    )
    assert "planted fault" in (run.path / "logs" / "rank-2.log").read_text()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_sets_exception_names_the_sample(app, workers):
    task = [*arguments(), "data.train_dataset._target_=sources.Broken", f"data.num_workers={workers}"]
    assert "sample 17 of data.train_dataset" in app.train(*task, expect=1).said


def test_a_killed_rank_is_named(app):
    said = app.train(*arguments(), *layout("3"), env={"TOY_FAULT": "SIGKILL:3:1"}, expect=1, seconds=40).said
    assert ("rank 1 on" in said, "killed by SIGKILL" in said, "Traceback" in said) == (True, True, False)


@pytest.mark.parametrize("action", ["raise", "SIGKILL", "hang"])
def test_max_restarts_goes_on_from_the_last_checkpoint(app, action):
    more = [
        "launcher.max_restarts=1",
        "checkpoint.every_n_steps=2",
        f"trainer.hang_timeout={3 if action == 'hang' else 60}",
    ]
    run = app.train(*arguments(), *layout("2x2"), *more, env={"TOY_FAULT": f"{action}:5:3"})
    assert "continuing from step 4" in run.said
    assert Plain().gap(run) < 1e-9
    assert len(run.rows) == 10


def test_restarts_run_out(app):
    run = app.train(*arguments(), "launcher.max_restarts=2", env={"TOY_FAULT": "exit:1:0:always"}, expect=1)
    assert run.said.count("exited with status 3") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "fault", "words"),
    [
        ("toy.Net", "hang:2:1", "in fault"),
        ("toy.Net", "SIGSTOP:2:1", "process is stopped"),
        ("modules.StuckInBackward", ":-1:-1", "in the backward pass"),
    ],
)
def test_a_hang_names_the_rank_and_its_stack(app, model, fault, words):
    run = app.train(*arguments(model=model), *layout("3"), "trainer.hang_timeout=3", env={"TOY_FAULT": fault}, expect=1)
    assert f"rank 1 on {os.uname().nodename} is stuck" in run.result["error"]
    assert words in run.said


def test_a_slow_validation_is_no_hang(app):
    app.train(*arguments(model="modules.SlowValidation", epochs=1, val=2), *layout("2"), "trainer.hang_timeout=2.5")


def test_a_non_finite_loss_names_its_step_and_samples(app):
    more = [
        "checkpoint.every_n_steps=1",
        "data.shuffle=false",
        "launcher.max_restarts=3",
        "trainer.log_every_n_steps=50",
    ]
    run = app.train(*arguments(), *layout("2"), *more, env={"TOY_FAULT": "nan:2:1"}, expect=1)
    assert "in step 3, on rank 1, for samples 30, 31, 32, 33, 34, 35." in run.result["error"]
    assert Plain(steps=2, order=lambda _: list(range(50))).gap(run) < 1e-9


def test_weights_that_hold_nan_are_not_saved(app):
    run = app.train(*arguments(model="modules.BadGradient"), "checkpoint.every_n_steps=2", expect=1)
    assert "NaN after step 4" in run.said
    assert Plain(steps=2).gap(run) < 1e-9


def test_ranks_end_with_a_killed_launcher_and_its_lock_does_not_block(app):
    started = under_way(app, *layout("2"), "data.num_workers=1", "checkpoint.every_n_steps=1")
    assert f"in use by a live job (process {started.pid}" in app.run(*LONG, "run_dir=run", expect=2).err
    until((app["run"].path / "checkpoints" / "last.ckpt").exists)
    os.kill(started.pid, signal.SIGKILL)
    until(lambda: not app.processes(), 10)
    assert "continuing" in app.train(*LONG, "trainer.max_time=00:00:00:01").said


@pytest.mark.slow
def test_a_suspended_job_is_no_hang(app):
    started = under_way(app, *layout("2"), "trainer.hang_timeout=4")
    os.killpg(started.pid, signal.SIGSTOP)
    time.sleep(6)
    psutil.Process(started.pid).resume()
    os.killpg(started.pid, signal.SIGCONT)
    time.sleep(2.5)
    os.kill(started.pid, signal.SIGTERM)
    started.wait(143)


@pytest.mark.parametrize("model", ["toy.Net", "modules.Large"], ids=["blocking", "background"])
def test_a_full_destination_fails_and_keeps_the_checkpoint_before(app, model):
    more = ["checkpoint.every_n_steps=2", "+callbacks.full._target_=modules.BreakCheckpoints", *layout("2")]
    run = app.train(*arguments(model=model), *more, expect=1)
    assert "cannot save the checkpoint of step 4" in run.said
    assert "File too large" in run.result["error"]
    assert run.checkpoint()["global_step"] == 2
    assert len(list((run.path / "checkpoints").iterdir())) == 2


def test_saving_does_not_use_the_temporary_folder(app):
    run = app.train(*arguments(), "+callbacks.tmp._target_=modules.BreakTemporaryFolder")
    assert run.checkpoint()["global_step"] == 10


def test_a_background_save_holds_the_state_of_its_own_step(app):
    run = app.train(*arguments(model="modules.Large", epochs=1), "checkpoint.every_n_steps=1", "checkpoint.keep=5")
    for step in range(1, 6):
        assert run.checkpoint(f"step-{step:08d}")["state_dict"]["ballast"].unique().tolist() == [step]


def test_a_metric_to_monitor_that_is_never_logged(app):
    assert (
        "The model logs train/loss, val/loss" in app.train(*arguments(), "checkpoint.monitor=val_loss", expect=1).said
    )


@pytest.mark.parametrize(
    ("model", "every", "reserved"),
    [("Frozen", 4, [[1, 64]]), ("FrozenAndUnsaved", 4, [[1, 0]]), ("Frozen", "null", [])],
)
def test_memory_is_set_aside_only_for_what_will_be_saved_in_the_background(app, model, every, reserved):
    app.train(*arguments(model=f"pacing.{model}", epochs=1), f"checkpoint.every_n_steps={every}")
    assert recorded(app.cwd, "reserved") == reserved
