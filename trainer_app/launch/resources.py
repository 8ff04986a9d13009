"""What to ask Slurm for, in the words of submitit's SlurmExecutor."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_app.compat.submitit import sbatch_script
from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.launch.requeue import margin
from trainer_app.launch.slurm_logs import LogFolder
from trainer_app.plan.batch import ceil_div
from trainer_app.runs.naming import safe

Parameters = Callable[[Config], dict[str, Any]]
_AUTO_CPUS = 4
_LAYOUT = ("nodes", "ntasks", "ntasks-per-node", "array", "output", "error")


def layout(config: Config) -> dict[str, Any]:
    """One task per node, which starts that node's ranks."""
    trainer, launcher = config.trainer, config.launcher
    if trainer.devices is not None and not isinstance(trainer.devices, int):
        raise Refused(
            f"trainer.devices={trainer.devices} does not say how many GPUs to ask Slurm for.\nGive a count."
        )
    devices, workers = trainer.devices or 1, config.data.num_workers["train"]
    cpus = launcher.cpus_per_device
    if cpus == "auto":
        cpus = _AUTO_CPUS if workers == "auto" else 1 + workers
    gpus = f"{launcher.gpu_type}:{devices}" if launcher.gpu_type else devices
    return {
        "nodes": trainer.num_nodes or 1,
        "ntasks_per_node": 1,
        "cpus_per_task": devices * cpus,
        "gpus_per_node": None if trainer.accelerator == "cpu" else gpus,
    }


def _finish(parameters: dict[str, Any], config: Config, options: dict[str, Any]) -> dict[str, Any]:
    options = {
        name.replace("_", "-"): value for name, value in options.items() if value is not False
    }
    for name in options.keys() & _LAYOUT:
        raise Refused(
            f"the sbatch option {name} cannot be set.\nIt follows from trainer.num_nodes and run_dir."
        )
    if options.keys() & {"gres", "gpus", "gpus-per-task", "gpus-per-node"}:
        parameters["gpus_per_node"] = None
    # submitit keeps both spellings of an option apart, and so would write it twice.
    parameters = {
        name: value for name, value in parameters.items() if name.replace("_", "-") not in options
    }
    parameters["setup"] = [
        secrets.for_shell(line) for line in parameters.get("setup", [])
    ]  # the script is stored
    cpus = options.get("cpus-per-task", parameters.get("cpus_per_task"))
    return {
        "job_name": None if "job-name" in options else safe(config.name),
        "wckey": None,
        **{name: value for name, value in parameters.items() if value not in (None, [], "")},
        "stderr_to_stdout": True,
        "srun_args": [f"--cpus-per-task={cpus}"]
        if cpus
        else [],  # some versions of srun do not inherit it
        "additional_parameters": ({} if "no-requeue" in options else {"requeue": True}) | options,
    }


def from_launcher(config: Config) -> dict[str, Any]:
    """For launcher=slurm."""
    launcher = config.launcher
    parameters = layout(config) | {
        "time": ceil_div(launcher.time, 60),
        "signal_delay_s": margin(launcher.time, launcher.grace),
        "exclude": ",".join(launcher.exclude),
        **{
            name: getattr(launcher, name)
            for name in ("partition", "mem", "account", "constraint", "qos", "setup")
        },
    }
    return _finish(parameters, config, launcher.sbatch)


def from_hydra(config: Config, settings: dict[str, Any], typed: set[str]) -> dict[str, Any]:
    """For hydra/launcher=submitit_slurm. `typed` names the settings that the user overrode."""
    parameters, devices = layout(config), config.trainer.device_count or 1
    stated = {name: value for name, value in settings.items() if value is not None}
    allowed = {
        "nodes": [parameters["nodes"]],
        "tasks_per_node": [devices, 1],
        "gpus_per_node": [devices],
    }
    for name, values in allowed.items():
        if name in stated and stated[name] not in values and (name in typed or stated[name] != 1):
            key = "num_nodes" if name == "nodes" else "devices"
            raise Refused(
                f"hydra.launcher.{name}={stated[name]}, but trainer.{key} is {values[0]}.\n"
                f"Leave hydra.launcher.{name} out: it follows trainer.{key}."
            )
    tasks, minutes = stated.get("tasks_per_node", 1), stated["timeout_min"]
    passed = (
        "partition",
        "qos",
        "comment",
        "constraint",
        "exclude",
        "account",
        "setup",
        "mem_per_gpu",
        "mem_per_cpu",
    )
    parameters |= {name: stated[name] for name in (*passed, "gpus_per_node") if name in stated}
    parameters |= {
        "time": minutes,
        "signal_delay_s": margin(minutes * 60, stated["signal_delay_s"]),
    }
    options: dict[str, Any] = {
        name: stated[name] for name in ("gres", "cpus_per_gpu") if name in stated
    }
    if "cpus_per_task" in stated or "cpus_per_gpu" in stated:
        parameters["cpus_per_task"] = stated.get("cpus_per_task", 0) * tasks or None
    if "mem_gb" in stated:
        parameters["mem"] = f"{stated['mem_gb']}G"
    if "name" in typed:
        options["job_name"] = stated["name"]
    return _finish(parameters, config, options | stated.get("additional_parameters", {}))


def script(parameters: dict[str, Any], run_dir: Path) -> str:
    folder = str(LogFolder(run_dir).pattern)
    return sbatch_script(
        shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", folder]),
        folder,
        parameters,
    )
