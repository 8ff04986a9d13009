"""Asks Slurm about the job that this process is in."""

import os
import re
import subprocess

from trainer_app.compat.submitit import expand_hosts
from trainer_app.protocol import signals

_TIMEOUT = 20
# As in "Nodes=gpu[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:3(IDX:0,2-3),nic:1(IDX:0)".
_NODES = re.compile(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)")
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(]+)?:(\d+)\(")


def job_id() -> str:
    """Returns the job's id, in the form that names one task of an array and not all of them."""
    array_job = os.environ.get("SLURM_ARRAY_JOB_ID")
    array_task = os.environ.get("SLURM_ARRAY_TASK_ID")
    if array_job and array_task:
        return f"{array_job}_{array_task}"
    return os.environ["SLURM_JOB_ID"]


def describe_job() -> dict[str, str]:
    """Returns what scontrol knows of this job, or nothing if it did not answer."""
    description = run("show", "job", "--oneliner", job_id()) or ""
    return dict(re.findall(r"(\w+)=(\S*)", description))


def gpus_by_host() -> dict[str, int]:
    """Returns the number of GPUs that the job has on each node, or nothing without an answer.

    No variable tells that: --gres sets none, and --gpus gives only the sum.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return {}
    description = run("show", "job", "--oneliner", "--details", job_id()) or ""
    gpus = {}
    for hosts, resources in _NODES.findall(description):
        for host in expand_hosts(hosts):
            gpus[host] = sum(int(number) for number in _GPUS.findall(resources))
    return gpus


def other_resources() -> list[str]:
    """Returns what the job's --gres asks for besides GPUs, such as "nic:1"."""
    # By Slurm's version, an entry begins with "gres/", with "gres:" or with its name.
    entries = describe_job().get("TresPerNode", "").split(",")
    resources = [re.sub(r"^gres[:/]", "", entry) for entry in entries if entry]
    return [resource for resource in resources if not re.match(r"gpu($|[:=])", resource)]


def run(*arguments: str) -> str | None:
    """Returns scontrol's output, or None if it failed."""
    try:
        with signals.blocked():  # Slurm signals all of the job's processes, scontrol too
            completed = subprocess.run(
                ["scontrol", *arguments],
                capture_output=True,
                text=True,
                timeout=_TIMEOUT,
                check=True,
            )
    except (OSError, subprocess.SubprocessError):
        return None
    return completed.stdout
