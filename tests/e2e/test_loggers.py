"""W&B with the real client, read back from the offline run's own files; and TensorBoard."""

import json
import socket

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.oracle import Plain, arguments, layout
from tests.wandb_files import offline_runs

TASK = [*arguments(), "logger=wandb"]
SECRET = "0123456789abcdef0123456789abcdef01234567"


def test_one_run_across_ranks_and_restarts(app):
    task = [*TASK, *layout("2x2"), "checkpoint.every_n_steps=2", "launcher.max_restarts=1"]
    app.train(*task, env={"TOY_FAULT": "SIGTERM:2:1"}, expect=143)
    run = app.train(*task, env={"TOY_FAULT": "raise:6:0"})
    parts = offline_runs(run.path)
    assert (len(parts), len({part.id for part in parts})) == (3, 1)
    losses = {row["trainer/global_step"]: row["train/loss"] for part in parts for row in part.rows}
    assert losses == pytest.approx(Plain().losses)
    assert parts[-1].x_axis == "trainer/global_step"
    assert parts[-1].config["plan"]["world_size"] == 4
    assert parts[-1].config["data"]["global_batch_size"] == 12


def test_each_sweep_job_has_its_own_closed_run(app):
    app.run("-m", *TASK, "seed=1,2", "run_dir=sweep")
    (first,), (second,) = (offline_runs(app.cwd / "sweep" / f"seed-{seed}") for seed in (1, 2))
    assert first.id != second.id
    assert first.group == second.group != ""
    assert (first.closed, second.closed, second.config["seed"]) == (True, True, 2)


def test_without_a_key_it_logs_offline_and_says_how_to_sync(app):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        env = {"WANDB_MODE": None, "WANDB_API_KEY": None, "HOME": app.cwd}
        run = app.train(*TASK, env=env | {"WANDB_BASE_URL": f"http://127.0.0.1:{unused.getsockname()[1]}"})
    assert "no API key" in run.said
    assert "wandb sync run/wandb/offline-run-" in run.said
    assert len(offline_runs(run.path)[0].rows) == 10


@pytest.mark.slow
def test_an_outage_does_not_stop_training(app):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"WANDB_MODE": None, "WANDB_API_KEY": SECRET, "HOME": app.cwd}
        run = app.train(*TASK, env=env | {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"})
    assert "cannot be reached" in run.said
    assert Plain().gap(run) < 1e-9


def test_no_secret_from_the_environment_is_stored(app):
    more = ["+launcher.env.WANDB_API_KEY=null", "+model.token=${oc.env:HF_TOKEN}", "model._target_=modules.WithToken"]
    run = app.train(*TASK, *more, *layout("2"), env={"WANDB_API_KEY": SECRET, "HF_TOKEN": SECRET[::-1]})
    assert json.loads((app.cwd / "token.0.jsonl").read_text()) == len(SECRET)
    for content in [run.said.encode(), *(path.read_bytes() for path in run.path.rglob("*") if path.is_file())]:
        assert SECRET.encode() not in content
        assert SECRET[::-1].encode() not in content


def test_a_typed_secret_gets_a_warning_with_the_safe_form(app):
    assert "+launcher.env.HF_TOKEN=null" in app.run("command=plan", "+launcher.env.HF_TOKEN=hf_abcdefgh").err


def test_tensorboard_has_each_step_once_after_a_crash(app):
    task = [*arguments(), "logger=tensorboard", "checkpoint.every_n_steps=4", "launcher.max_restarts=1", *layout("2")]
    run = app.train(*task, env={"TOY_FAULT": "raise:6:0"})
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(1, 11))
    assert len(run.rows) == 10
