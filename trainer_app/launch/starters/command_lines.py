"""The ssh and srun commands that start remote agents."""

import os
import re
import shlex
import sys
from collections.abc import Sequence

from trainer_app.config.schema import Config
from trainer_app.launch.slurm import allocation
from trainer_app.launch.starters.remote_agent import FLAG

_AGENT_COMMAND = [sys.executable, "-m", "trainer_app", FLAG]
_LONGEST_CONNECT_TIMEOUT = 20
# srun reads these as options.
_DIVIDING_VARIABLE = re.compile(
    r"SLURM_(NTASKS\w*|NPROCS|TASKS_PER_NODE|\w+_PER_TASK)|SRUN_CPUS_PER_TASK"
    r"|SLURM_(GPUS|GPUS_PER_NODE|GPUS_PER_SOCKET|GPU_BIND|TRES_BIND)"
)


def ssh_command(host: str, config: Config) -> list[str]:
    """Returns the command that starts an agent on a host, in the directory that we are in."""
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": max(1, int(min(config.launcher.timeout / 2, _LONGEST_CONNECT_TIMEOUT))),
        "ServerAliveInterval": 5,
        "ServerAliveCountMax": 4,
    }
    flags = []
    for name, value in options.items():
        flags += ["-o", f"{name}={value}"]
    agent = shlex.join(["env", *_interpreter_variables(config), *_AGENT_COMMAND])
    return ["ssh", "-T", *flags, "--", host, f"cd {shlex.quote(os.getcwd())} && exec {agent}"]


def _interpreter_variables(config: Config) -> list[str]:
    """Returns NAME=VALUE for what Python reads as it starts, which cannot wait for the orders.

    PYTHONPATH is always forwarded, and LD_LIBRARY_PATH only if launcher.env names it.
    """
    stated = config.launcher.env
    names = ["PYTHONPATH"]
    if "LD_LIBRARY_PATH" in stated:
        names.append("LD_LIBRARY_PATH")
    values = {name: stated.get(name) or os.environ.get(name) for name in names}
    return [f"{name}={value}" for name, value in values.items() if value]


def srun_command(nodes: int, *options: str, hosts: Sequence[str] = ()) -> list[str]:
    """Returns the command that starts one agent on each node of the allocation, or on `hosts`."""
    if hosts:
        options = (f"--nodelist={','.join(hosts)}", *options)
    return [
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        *allocation.gpu_options(hosts),
        "--whole",
        "--cpu-bind=none",
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--export=ALL",
        *options,
        *_AGENT_COMMAND,
    ]


def srun_environment() -> dict[str, str]:
    """Returns this process's environment without the job's division into tasks and GPUs.

    One task per node takes the whole allocation, however the job divided it.
    """
    return {
        name: value for name, value in os.environ.items() if not _DIVIDING_VARIABLE.fullmatch(name)
    }
