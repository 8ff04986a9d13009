"""command=evaluate and command=predict."""

import copy
from pathlib import Path
from typing import Any

from trainer_app.commands.claim import claimed, existing_file
from trainer_app.commands.job import Job
from trainer_app.commands.train import metric_rows
from trainer_app.config.compare import moved
from trainer_app.control import signals
from trainer_app.control.outcome import Outcome
from trainer_app.errors import Refused
from trainer_app.launch.agent import Agent
from trainer_app.plan.plan import table
from trainer_app.runs import checkpoints
from trainer_app.runs.folder import RunFolder

ENTRY = "trainer_app.training.inference:evaluate"
_PREDICT = "trainer_app.training.inference:predict"
_OF_THE_RUN = ("model", "data", "seed", "name", "trainer.precision")


def _get(config: dict[str, Any], key: str) -> Any:
    for name in key.split("."):
        config = config[name]
    return config


def _set(config: dict[str, Any], key: str, value: Any) -> None:
    *groups, leaf = key.split(".")
    for name in groups:
        config[name] = config[name] if isinstance(config.get(name), dict) else {}
        config = config[name]
    config[leaf] = copy.deepcopy(value)


def _with_saved(job: Job, saved: dict[str, Any]) -> dict[str, Any]:
    """The run's model and data, with what the command line says of them on top."""
    given, typed = job.config.raw, job.overridden
    raw = copy.deepcopy(given)
    for key in () if "experiment" in typed else _OF_THE_RUN:
        _set(raw, key, _get(saved, key))
    for key in [key for key in typed if key.partition(".")[0] in ("model", "data") or key in _OF_THE_RUN]:
        try:
            _set(raw, key, _get(given, key))
        except (KeyError, TypeError):  # removed with ~
            _get(raw, key.rpartition(".")[0]).pop(key.rpartition(".")[2], None)
    old, new = saved["data"].get("path"), raw["data"].get("path")
    for node in raw["data"].values() if old != new else ():
        if isinstance(node, dict):
            node.update({k: moved(v, old, new) for k, v in node.items() if k == "path" or (old and isinstance(v, str))})
    return raw


def _find(agent: Agent, job: Job) -> tuple[str, dict[str, Any]]:
    """The checkpoint, and the config to use it with. Never one from inside the checkpoint: it names code to run."""
    config = job.config
    path = existing_file("ckpt_path", config.ckpt_path)
    folders = [RunFolder(Path(config.run_dir).expanduser())] if config.run_dir else []
    if path is None:
        if not folders:
            raise Refused(f"command={config.command} needs weights.\nGive run_dir, or ckpt_path.")
        folders[0].check()
        if not (newest := checkpoints.newest_whole(folders[0].checkpoints, agent.console.warn)):
            raise Refused(f"run_dir={config.run_dir} holds no checkpoint.\nGive the folder of a run, or ckpt_path.")
        path = str(newest)
    if Path(path).resolve().parent.name == "checkpoints":
        folders.append(RunFolder(Path(path).resolve().parent.parent))
    saved = next((folder.read_config() for folder in folders if folder.read("plan")), None)
    return path, _with_saved(job, saved) if saved else config.raw


def run(agent: Agent, job: Job) -> Outcome:
    checkpoint, raw = agent.share(lambda: _find(agent, job))
    own_path = job.config.data.path if not agent.first and "data.path" in job.overridden else None
    job = job.with_config(**raw | {"run_dir": job.config.run_dir})
    if own_path:
        job = job.with_config(**_with_saved(job.with_config(data=raw["data"] | {"path": own_path}), raw))
    agent.config, predicting = job.config, job.config.command == "predict"
    with claimed(agent, job) as claim:
        where = {"folder": str(claim.own.path), "checkpoint": checkpoint}
        outcome = agent.run(_PREDICT if predicting else ENTRY, where, logs=claim.own.logs, saves=predicting)
        claim.keep, folder = outcome.status != "refused", claim.first
        if agent.first and claim.keep:
            folder.identity()
        if outcome.status == "stopped":
            again = [("continue", job.command(run_dir=folder.path))] * predicting
            outcome.text = table([("result", f"stopped by {signals.name(outcome.signal)}"), *again])
        elif outcome.status == "finished" and predicting:
            earlier = outcome.value["earlier"]
            outcome.text = table(
                [("result", f"{folder.predictions}" + f" · {earlier:,} were there already" * bool(earlier))]
            )
        elif outcome.status == "finished" and agent.first:
            name = f"evaluate-{job.config.split}"
            folder.write(name, outcome.value)
            result = f"{outcome.value['samples']:,} samples · {folder.path / name}.json"
            outcome.text = table([("result", result), *metric_rows(outcome.value["metrics"])])
        return outcome
