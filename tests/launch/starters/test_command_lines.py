"""The commands that start remote agents."""

import pytest

from tests.launch.helpers import config_of
from trainer_app.launch.starters.command_lines import srun_environment, ssh_command


@pytest.mark.parametrize(
    ("overrides", "variables"),
    [
        ("", "PYTHONPATH=/code"),
        ("launcher.env.LD_LIBRARY_PATH=null", "PYTHONPATH=/code LD_LIBRARY_PATH=/lib"),
        ("launcher.env.PYTHONPATH=/mine launcher.env.OTHER=1", "PYTHONPATH=/mine"),
    ],
)
def test_ssh_passes_only_what_python_reads_as_it_starts(monkeypatch, overrides, variables):
    monkeypatch.setenv("PYTHONPATH", "/code")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/lib")
    assert f"&& exec env {variables} /" in ssh_command("node1", config_of(overrides))[-1]


def test_srun_does_not_inherit_the_division_into_tasks(monkeypatch):
    names = {f"SLURM_{name}" for name in ("NTASKS", "CPUS_PER_TASK", "TRES_PER_TASK", "TRES_BIND", "GPUS", "JOB_ID")}
    for name in names:
        monkeypatch.setenv(name, "4")
    assert srun_environment().keys() & names == {"SLURM_JOB_ID"}
