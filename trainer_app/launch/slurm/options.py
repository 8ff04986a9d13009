"""What to ask Slurm for, in the words of submitit's SlurmExecutor.

"Parameters" are the executor's own arguments. "Options" are raw sbatch options, which win.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_app.compat.submitit import sbatch_script
from trainer_app.config import secrets
from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.errors import Refused
from trainer_app.launch.slurm.logs import LogFolder
from trainer_app.launch.slurm.requeue import warning_margin
from trainer_app.plan.batch import ceil_div
from trainer_app.runs.naming import safe

ParametersFor = Callable[[Config], dict[str, Any]]

_DEFAULT_CPUS_PER_DEVICE = 4
_RESERVED_OPTIONS = (
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "ntasks-per-gpu",
    "array",
    "output",
    "error",
)
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-task", "gpus-per-node")
_GPU_COUNT = re.compile(r"(?:[^:,]+:)?(\d+)")  # [TYPE:]NUMBER
_GRES_COUNT = re.compile(f"gpu:{_GPU_COUNT.pattern}")
_HYDRA_PARAMETERS = (
    "partition",
    "qos",
    "comment",
    "constraint",
    "exclude",
    "account",
    "setup",
    "mem_per_gpu",
    "mem_per_cpu",
    "gpus_per_node",
)
_HYDRA_OPTIONS = ("gres", "cpus_per_gpu")


def from_launcher(config: Config) -> dict[str, Any]:
    """Returns the executor's parameters for launcher=slurm."""
    launcher = config.launcher
    parameters = _layout(config) | {
        "time": ceil_div(launcher.time, 60),
        "signal_delay_s": warning_margin(launcher.time, launcher.grace),
        "exclude": ",".join(launcher.exclude),
        "partition": launcher.partition,
        "mem": launcher.mem,
        "account": launcher.account,
        "constraint": launcher.constraint,
        "qos": launcher.qos,
        "setup": launcher.setup,
    }
    return _combine(parameters, launcher.sbatch, config)


def from_hydra(config: Config, settings: dict[str, Any], overridden: set[str]) -> dict[str, Any]:
    """Returns the executor's parameters for hydra/launcher=submitit_slurm.

    `settings` are that launcher's, and `overridden` names those that the user typed.
    """
    parameters = _layout(config)
    stated = {name: value for name, value in settings.items() if value is not None}
    _check_hydra_layout(config, stated, overridden)

    parameters |= {name: stated[name] for name in _HYDRA_PARAMETERS if name in stated}
    minutes = stated["timeout_min"]
    parameters["time"] = minutes
    parameters["signal_delay_s"] = warning_margin(minutes * 60, stated["signal_delay_s"])
    if "cpus_per_task" in stated or "cpus_per_gpu" in stated:
        # Our one task per node gets the cores of all the tasks that the user had in mind.
        cpus_per_node = stated.get("cpus_per_task", 0) * stated.get("tasks_per_node", 1)
        parameters["cpus_per_task"] = cpus_per_node or None
    if "mem_gb" in stated:
        parameters["mem"] = f"{stated['mem_gb']}G"

    options = {name: stated[name] for name in _HYDRA_OPTIONS if name in stated}
    if "name" in overridden:
        options["job_name"] = stated["name"]
    options |= stated.get("additional_parameters", {})
    return _combine(parameters, options, config)


def script(parameters: dict[str, Any], run_dir: Path) -> str:
    """Returns the script that would be submitted, without writing anything."""
    return sbatch_script(str(LogFolder(run_dir).pattern), parameters)


def _layout(config: Config) -> dict[str, Any]:
    """Returns the parameters for one task per node, which starts that node's ranks."""
    trainer = config.trainer
    if trainer.devices is not None and not isinstance(trainer.devices, int):
        raise Refused(
            f"trainer.devices={trainer.devices} does not say how many GPUs to ask Slurm for.\n"
            "Give a count."
        )
    devices = trainer.devices or 1
    return {
        "nodes": trainer.num_nodes or 1,
        "ntasks_per_node": 1,
        "cpus_per_task": devices * _cpus_per_device(config),
        "gpus_per_node": _gpus_per_node(config, devices),
    }


def _cpus_per_device(config: Config) -> int:
    if config.launcher.cpus_per_device != "auto":
        return config.launcher.cpus_per_device
    workers = config.data.num_workers["train"]
    if workers == "auto":
        return _DEFAULT_CPUS_PER_DEVICE
    return 1 + workers


def _gpus_per_node(config: Config, devices: int) -> int | str | None:
    if config.trainer.accelerator == "cpu":
        return None
    if config.launcher.gpu_type:
        return f"{config.launcher.gpu_type}:{devices}"
    return devices


def _check_hydra_layout(config: Config, stated: dict[str, Any], overridden: set[str]) -> None:
    """Refuses settings of Hydra's launcher that contradict the trainer's layout."""
    nodes = config.trainer.num_nodes or 1
    devices = config.trainer.device_count or 1
    rules = [
        ("nodes", "num_nodes", [nodes]),
        ("tasks_per_node", "devices", [devices, 1]),
        ("gpus_per_node", "devices", [devices]),
    ]
    for setting, trainer_key, allowed in rules:
        if setting not in stated or stated[setting] in allowed:
            continue
        is_hydras_default = stated[setting] == 1 and setting not in overridden
        if not is_hydras_default:
            raise Refused(
                f"hydra.launcher.{setting}={stated[setting]}, "
                f"but trainer.{trainer_key} is {allowed[0]}.\n"
                f"Leave hydra.launcher.{setting} out: it follows trainer.{trainer_key}."
            )


def _combine(
    parameters: dict[str, Any], raw_options: dict[str, Any], config: Config
) -> dict[str, Any]:
    """Returns all that the executor gets: our parameters, less those that an option replaces."""
    options = _checked_options(raw_options)
    _check_enough_gpus(options, config.trainer)
    parameters = _not_replaced(parameters, options)

    combined: dict[str, Any] = {"job_name": safe(config.name), "wckey": None}
    if "job-name" in options:
        combined["job_name"] = None
    combined |= {name: value for name, value in parameters.items() if value not in (None, [], "")}
    if "setup" in combined:  # the script is stored, so it must hold no secret
        combined["setup"] = [secrets.for_shell(line) for line in combined["setup"]]
    combined["stderr_to_stdout"] = True

    combined["srun_args"] = []
    if cpus := options.get("cpus-per-task", parameters.get("cpus_per_task")):
        combined["srun_args"] = [f"--cpus-per-task={cpus}"]  # some versions do not inherit it

    if config.launcher.min_nodes:  # neither the job nor its step may end with a node
        options = {"no-kill": True} | options
        combined["srun_args"] += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
    if "no-requeue" not in options:
        options = {"requeue": True} | options
    combined["additional_parameters"] = options
    return combined


def _checked_options(raw_options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options in sbatch's spelling, without those that are switched off."""
    options = {
        name.replace("_", "-"): value for name, value in raw_options.items() if value is not False
    }
    for name in options:
        if name in _RESERVED_OPTIONS:
            raise Refused(
                f"the sbatch option {name} cannot be set.\n"
                "It follows from trainer.num_nodes and run_dir: each node gets one task."
            )
    return options


def _check_enough_gpus(options: dict[str, Any], trainer: TrainerConfig) -> None:
    """Refuses an option for fewer GPUs than ranks, which would fail only after the queue."""
    if trainer.accelerator == "cpu" or not trainer.device_count:
        return
    for name in options.keys() & _GPU_OPTIONS:
        needed = trainer.device_count
        if name == "gpus":
            needed *= trainer.num_nodes or 1
        pattern = _GRES_COUNT if name == "gres" else _GPU_COUNT
        match = pattern.fullmatch(str(options[name]))
        if match and int(match[1]) < needed:
            raise Refused(
                f"the sbatch option {name}={options[name]} gives too few GPUs for "
                f"trainer.devices={trainer.device_count}, since each node has one task.\n"
                f"Leave the option out, or ask for {needed}."
            )


def _not_replaced(parameters: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters that no option stands in for.

    submitit keeps both spellings of an option apart, and so would write it twice.
    """
    replaced = set(options)
    if replaced.intersection(_GPU_OPTIONS):
        replaced.add("gpus-per-node")
    return {
        name: value for name, value in parameters.items() if name.replace("_", "-") not in replaced
    }
