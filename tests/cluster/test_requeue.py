"""Time limits, requeues and cancellations. No job is given a run_dir. Each test runs its jobs side by side."""

import pytest

from tests.cluster.helpers import SECONDS, job_ids, without
from tests.harness import COMMAND, until
from tests.launch.helpers import SLOW
from tests.oracle import Plain, arguments

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(480)]
LONG = [*arguments(epochs=24), SLOW, "trainer.accelerator=cpu", "launcher.grace=20"]  # 120 s until it is restarted


def submit(bed, ways, minutes):
    """{way: job id}, and the commands that wait for theirs. A job's name is its way."""
    hydras = ["-m", "hydra/launcher=submitit_slurm", f"hydra.launcher.timeout_min={minutes}"]
    submitting = {
        "slurm": ["launcher=slurm", f"launcher.time=00:{minutes:02}:00", "trainer.num_nodes=2"],
        "submitit": [*hydras, "hydra.launcher.signal_delay_s=20"],
    }
    scripts = {
        "plain": ("", []),
        "signal": ("--nodes=2 --signal=USR1@20", []),
        "srun": ("", ["srun"]),
        "exec": ("--signal=B:USR1@20", ["exec"]),
        "exec-2": ("--nodes=2", ["exec"]),
    }
    jobs, waiting = {}, []
    for way in ways:
        if way in submitting:
            waiting.append(bed.start(*submitting[way], *LONG, f"name={way}"))
            (jobs[way],) = job_ids(waiting[-1])
        else:
            options, before = scripts[way]
            jobs[way] = bed.sbatch(f"--time={minutes} {options}", [*before, *COMMAND, *LONG, f"name={way}"])
    return jobs, waiting


def run_of(app, way):
    (folder,) = app.cwd.glob(f"outputs/{way}/*")
    return app[folder / "job" if way == "submitit" else folder]


def check_continued_once(app, bed, jobs, waiting):
    plain = Plain(epochs=24)
    for way, job in jobs.items():
        assert bed.ended(job, seconds=2 * SECONDS)["Restarts"] == "1", way
        assert bed.log(job).count("continuing from step") == 1, f"{way}:\n{bed.log(job)}"
        assert plain.gap(run_of(app, way)) < 1e-9, way
        assert list(run_of(app, way).curve("train/loss")) == list(range(1, 121)), way
    for started in waiting:
        started.wait()


def test_a_time_limit_requeues_once(app, bed):
    check_continued_once(app, bed, *submit(bed, ["slurm", "submitit", "plain", "signal", "exec"], minutes=2))


def test_scontrol_requeue_continues_from_the_step_that_it_interrupted(app, bed):
    jobs, waiting = submit(bed, ["slurm", "submitit", "plain", "signal"], minutes=30)
    for job in jobs.values():
        bed.training(job)
    bed.cluster.call("scontrol", "requeue", ",".join(jobs.values()))
    check_continued_once(app, bed, jobs, waiting)


def test_scancel_saves_and_does_not_requeue(app, bed):
    jobs, waiting = submit(bed, ["slurm", "exec-2", "srun", "plain"], minutes=30)
    for job in jobs.values():
        bed.training(job)
    bed.cluster.call("scancel", *jobs.values())
    for way, job in jobs.items():
        assert bed.ended(job, "CANCELLED")["Restarts"] == "0"
        run = run_of(app, way)
        assert (run.path / "result.json").exists(), f"{way}:\n{bed.log(job)}"
        assert Plain(steps=run.result["global_step"], epochs=None).gap(run) < 1e-9, way
    for started in waiting:
        started.wait(143)


def test_a_preempted_script_saves_in_the_grace_time(app, bed):
    """On one node there is no step for Slurm to signal. On two there is."""
    script = {"one": "--nodelist=node3", "two": "--nodelist=node[1-2]"}
    jobs = {
        way: bed.sbatch(f"--partition=low --exclusive {nodes}", [*COMMAND, *LONG, f"name={way}"])
        for way, nodes in script.items()
    }
    for job in jobs.values():
        bed.training(job)
    bed.sbatch("--partition=wide --nodes=3 --exclusive", "sleep 300")
    for way, job in jobs.items():
        until(lambda job=job: bed.cluster.job(job)["Restarts"] == "1", 60, "a requeue within the grace time", every=0.5)
        run = run_of(app, way)
        assert run.result["status"] == "stopped"
        assert Plain(steps=run.result["global_step"], epochs=None).gap(run) < 1e-9, way
    assert "Slurm is pre-empting the job" in bed.log(jobs["one"])


def test_without_scontrol_a_job_saves_by_its_end_time_and_says_so(app, bed):
    """The test bed's Slurm may be older than these variables. They put the end one margin and 15 s away."""
    times = "export SLURM_JOB_START_TIME=0 SLURM_JOB_END_TIME=$(($(date +%s) + 20 + 15))"
    path = f"PATH={without(app, bed, 'srun', 'scontrol')}"
    job = bed.sbatch("", times, ["env", path, *COMMAND, *LONG, "run_dir=run"])
    assert bed.ended(job, "FAILED")["Restarts"] == "0"
    said = " ".join(bed.log(job).split())
    assert said.index("cannot requeue itself") < said.index("time limit is near") < said.index("submit it again")
    assert Plain(steps=app["run"].result["global_step"], epochs=None).gap(app["run"]) < 1e-9
