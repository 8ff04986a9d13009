"""launcher=slurm and hydra/launcher=submitit_slurm."""

import os
import signal

import pytest

from tests.cluster.helpers import SECONDS, job_ids
from tests.launch.helpers import AWKWARD, OPTUNA, QUOTED, SLOW, check, check_optuna, table, witness, witnessed
from tests.oracle import arguments

pytestmark = pytest.mark.cluster
SLURM = [*arguments(), "launcher=slurm"]
SECRET = "s3cret-for-this-test"


def test_one_job_is_submitted_and_followed(app, bed):
    values = [f"+launcher.env.ODD={QUOTED}", f"+callbacks.witness.note={QUOTED}", "+launcher.env.MY_TOKEN=null"]
    setup = "launcher.setup=['export SET_UP=yes']"
    command = [*SLURM, "trainer.num_nodes=2", "trainer.devices=2", "run_dir='my run'", setup]
    started = bed.start(*command, witness("ODD", "MY_TOKEN", "SET_UP"), *values, env={"MY_TOKEN": SECRET})
    assert "finished at step 10" in started.wait(0, SECONDS).out
    check(app["my run"], "slurm", 2, 2)
    for name, value in {"ODD": AWKWARD, "note": AWKWARD, "MY_TOKEN": SECRET, "SET_UP": "yes"}.items():
        assert witnessed(app, name) == [value] * 4
    files = [path for path in app["my run"].path.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert bed.cluster.job(*job_ids(started))["TresPerNode"].endswith("gpu:2")
    again = bed.start(*command, env={"MY_TOKEN": SECRET}).wait().out
    assert "already finished" in again and "submitted" not in again


def test_the_keys_reach_slurm_and_wait_false_returns(bed):
    keys = "partition=main time=20-00:00:00 mem=3G exclude=[node1] account=lab cpus_per_device=3 wait=false"
    options = ["+launcher.sbatch.hold=true", "+launcher.sbatch.comment=hello", "name=mine", "trainer.devices=2"]
    started = bed.start(*SLURM, *(f"launcher.{key}" for key in keys.split()), *options).wait()
    expected = {
        "JobState": "PENDING",
        "JobName": "mine",
        "Partition": "main",
        "TimeLimit": "20-00:00:00",
        "MinMemoryNode": "3G",
        "ExcNodeList": "node1",
        "Account": "lab",
        "CPUs/Task": "6",
        "Comment": "hello",
    }
    known = bed.cluster.job(*job_ids(started))
    assert {key: known[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("launcher.partition=nowhere", "invalid partition specified: nowhere"),
        ("launcher.constraint=fast", "Invalid feature specification"),
        ("launcher.gpu_type=a100", "Requested node configuration is not available"),
    ],
)
def test_a_rejected_submission_shows_slurms_message(app, bed, override, words):
    assert words in app.refused(*SLURM, override, env=bed.env)


def test_a_job_that_dies_before_it_starts_python_shows_why(bed):
    started = bed.start(*SLURM, "launcher.setup=['echo no such module','exit 7']").wait(1)
    assert "no such module" in started.out and "FAILED without a result" in started.err


def test_layouts_are_swept_side_by_side(app, bed):
    started = bed.start("-m", *SLURM, "trainer.num_nodes=1,2", "run_dir=sweep", SLOW, "trainer.max_epochs=40")
    for job in job_ids(started.wait_for("num_nodes-2")):
        bed.training(job)
    assert [bed.cluster.job(job)["JobState"] for job in job_ids(started)] == ["RUNNING"] * 2
    (app.cwd / "go").touch()
    assert len(table(started.wait(0, SECONDS).out)) == 2
    for nodes in 1, 2:
        check(app[f"sweep/trainer.num_nodes-{nodes}"], "slurm", nodes, 1, epochs=40)


def test_ctrl_c_cancels_a_sweep_whose_jobs_save(app, bed):
    started = bed.start("-m", *SLURM, "trainer.max_epochs=100", "seed=1,2", "run_dir=sweep", SLOW)
    for job in job_ids(started.wait_for("seed-2")):
        bed.training(job)
    os.killpg(started.pid, signal.SIGINT)
    assert [row[0] for row in table(started.wait(130).out).values()] == ["stopped"] * 2
    assert not bed.cluster.queue()
    for run in app["sweep/seed-1"], app["sweep/seed-2"]:
        assert run.checkpoint()["global_step"] == run.result["global_step"] >= 2


def test_submitit_slurm_follows_the_trainer_and_reports_a_far_ranks_error(app, bed):
    command = ["-m", *arguments(model="launching.Picky"), "hydra/launcher=submitit_slurm", "+model.lr=0.02,0.05"]
    layout = ["trainer.num_nodes=2", "trainer.devices=2", "trainer.accelerator=cpu"]
    started = bed.start(*command, *layout, "run_dir=sweep").wait(1, SECONDS)
    assert "rank 3 on node2" in started.err and "planted fault" in started.err
    assert [bed.cluster.job(job)["JobState"] for job in job_ids(started)] == ["FAILED", "COMPLETED"]
    check(app["sweep/model.lr-0.05"], "slurm", 2, 2)


@pytest.mark.parametrize("launcher", ["launcher=slurm", "hydra/launcher=submitit_slurm"])
def test_optuna_gets_the_objective(app, bed, launcher):
    check_optuna(app, bed.start("-m", *arguments(), *OPTUNA, launcher, "run_dir=sweep").wait(1, SECONDS))


def test_an_account_that_equals_a_secret_reaches_slurm_and_a_setup_line_stores_none(app, bed):
    setup = f"launcher.setup=['export SET_UP={SECRET}']"
    env = {"SSH_KEY_NAME": "research", "MY_TOKEN": SECRET}
    started = bed.start(*SLURM, "launcher.account=research", setup, witness("SET_UP"), "run_dir=run", env=env)
    assert bed.cluster.job(*job_ids(started.wait(0, SECONDS)))["Account"] == "research"
    assert witnessed(app, "SET_UP") == [SECRET]
    files = [path for path in app["run"].path.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("inside", "more", "folder"),
    [
        (".", ["launcher=slurm", "run_dir=a%u%j%%\\b"], "a%u%j%%\\b"),
        ("100%u", ["-m", "hydra/launcher=submitit_slurm", "run_dir=sweep"], "100%u/sweep/job"),
    ],
)
def test_slurm_expands_nothing_in_the_folder(app, bed, inside, more, folder):
    (app.cwd / inside).mkdir(exist_ok=True)
    started = app.run(*more, *arguments(), env=bed.env, cwd=app.cwd / inside, seconds=SECONDS)
    check(app[folder], "slurm", 1, 1)
    (job,) = job_ids(started)
    assert "finished at step 10" in (app[folder].path / ".submitit" / job / f"{job}_0_log.out").read_text()
    assert [path.name for path in app.cwd.iterdir()] == [folder.split("/")[0]]


def test_a_rejected_submission_leaves_no_link(app, bed):
    assert "invalid partition" in app.refused(*SLURM, "launcher.partition=nowhere", "run_dir=new/a%u", env=bed.env)


def test_a_large_sweep_submits_as_it_goes_and_stops_at_ctrl_c(app, bed):
    started = bed.start("-m", *SLURM, "seed=range(10000)", "+launcher.sbatch.hold=true", "run_dir=sweep")
    started.wait_for("submitted job")
    os.killpg(started.pid, signal.SIGINT)
    assert started.wait(130).out.startswith("a sweep of 10,000 jobs\n")
    assert not bed.cluster.queue()
