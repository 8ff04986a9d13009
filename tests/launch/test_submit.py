"""A job that an earlier release has put in Slurm's queue must still start."""

import pickle

import submitit

from tests.launch.helpers import config_of


def as_pickled(module, name):
    """Returns what a pickle gives that refers to a function by its name."""
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_a_job_that_was_queued_under_the_released_names_runs(tmp_path):
    task = as_pickled("trainer_app.launch.submit", "_task")
    work = as_pickled("trainer_app.commands.dispatch", "in_queue")
    content = {"config": config_of("command=plan").raw, "arguments": ["command=plan"], "sweep": None}
    job = submitit.LocalExecutor(tmp_path).submit(task, work, content, None)
    assert job.result().status == "finished"
    assert "workers per rank" in job.stdout()
