"""The time limit of a job that cannot ask Slurm."""

import time

import pytest

from trainer_app.launch.slurm.requeue import TimeLimit
from trainer_app.protocol.console import Console


@pytest.mark.parametrize(
    ("used", "left", "near", "words"),
    [
        (3600, 100, True, "saves and stops before its time limit"),
        (3600, 200, False, "saves and stops before its time limit"),
        (0, 100, False, "saves and stops before its time limit"),  # the margin is at most a third of the limit
        (None, None, False, "--signal=USR1@120"),
    ],
)
def test_without_scontrol_the_variables_tell(monkeypatch, tmp_path, capfd, used, left, near, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    if left:
        monkeypatch.setenv("SLURM_JOB_START_TIME", str(int(time.time()) - used))
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + left))
    limit = TimeLimit(grace=120)
    for _ in range(2):  # the ranks may be started again
        limit.start(Console())
    assert limit.is_near() == near
    assert " ".join(capfd.readouterr().err.split()).count(words) == 1
