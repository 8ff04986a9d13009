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
    (app.cwd / ".netrc").write_text(f"default login user password {'a' * 40}\n")
    (app.cwd / ".netrc").chmod(0o644)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"WANDB_MODE": None, "WANDB_API_KEY": None, "NETRC": None, "HOME": app.cwd}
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


def test_two_built_in_loggers_and_one_by_its_target(app):
    mine = ["+logger.mine._target_=configured.FileLogger", "+logger.mine.path=${run_dir}/mine.jsonl"]
    run = app.train(*arguments(), "logger=[wandb,tensorboard]", *mine, *layout("2"))
    losses = pytest.approx(Plain().losses)
    (wandb_run,) = offline_runs(run.path)
    assert {row["trainer/global_step"]: row["train/loss"] for row in wandb_run.rows} == losses
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert {event.step: event.value for event in events} == losses
    config, *rows = map(json.loads, (run.path / "mine.jsonl").read_text().splitlines())
    assert config == {"seed": 0}
    assert {row["step"]: row["train/loss"] for row in rows} == run.curve("train/loss") == losses


def test_a_users_file_for_a_logger_wins_over_the_built_in_option(app):
    (app.cwd / "conf" / "logger").mkdir(parents=True)
    node = "_target_: lightning.pytorch.loggers.CSVLogger\nsave_dir: ${run_dir}\nname: theirs\n"
    (app.cwd / "conf" / "logger" / "mlflow.yaml").write_text(node)
    run = app.train("--config-dir", "conf", *arguments(), "logger=mlflow", env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    assert len((run.path / "theirs" / "version_0" / "metrics.csv").read_text().splitlines()) == 1 + 3


def test_wandb_by_its_target_is_closed(app):
    node = "+logger.w={_target_:pytorch_lightning.loggers.WandbLogger,save_dir:'${run_dir}',job_type:train}"
    (wandb_run,) = offline_runs(app.train(*arguments(), node).path)
    assert (wandb_run.closed, len(wandb_run.rows)) == (True, 10)


@pytest.mark.slow
def test_mlflow(app, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    app.train(*arguments(), "logger=mlflow", "name=mine", *layout("2"))
    client = mlflow.MlflowClient(f"file:{app.cwd}/mlruns")
    (logged,) = client.search_runs(client.get_experiment_by_name("mine").experiment_id)
    history = client.get_metric_history(logged.info.run_id, "train/loss")
    assert {point.step: point.value for point in history} == pytest.approx(Plain().losses)
    assert logged.info.status == "FINISHED"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("logger=aim", "+logger.NAME._target_=my.Logger"),
        ("logger=comet", "logger.comet needs a package"),
        ("+logger.mine.path=x", "+logger.mine._target_=my.Logger"),
        ("+logger.mine._target_=torch.nn.Tanh", "not a Logger"),
        (
            "+logger.c={_target_:pytorch_lightning.loggers.CSVLogger,save_dir:'${run_dir}',name:'',version:''}",
            "would replace the run's own metrics.csv",
        ),
    ],
)
def test_a_logger_that_cannot_be_used_is_refused(app, typed, words):
    assert words in app.refused(*arguments(), typed)


@pytest.mark.parametrize("profiler", ["simple", "advanced", "{_target_:pytorch_lightning.profilers.PyTorchProfiler}"])
def test_the_profilers_report_is_in_the_run_folder(app, profiler):
    run = app.train(*arguments(), f"+trainer.profiler={profiler}", *layout("2x1"))
    reports = sorted((run.path / "profiler").glob("*.txt"))
    assert [report.name for report in reports] == ["fit-profile-node-0-0.txt", "fit-profile-node-1-0.txt"]
    assert all("training_step" in report.read_text() or "aten::" in report.read_text() for report in reports)
    assert "the profiler's report goes to run/profiler" in run.said


def test_a_stopped_run_has_its_profile_too(app):
    run = app.train(*arguments(), "+trainer.profiler=simple", env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    (report,) = (run.path / "profiler").iterdir()
    assert "training_step" in report.read_text()
