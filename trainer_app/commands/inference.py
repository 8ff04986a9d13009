"""command=evaluate and command=predict."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer_app.commands.claim import claimed, existing_file
from trainer_app.commands.job import Job
from trainer_app.commands.train import metric_rows
from trainer_app.config import saved
from trainer_app.errors import Refused
from trainer_app.launch.agent import Agent
from trainer_app.launch.child import Entry
from trainer_app.launch.preload import preloading
from trainer_app.plan.plan import table
from trainer_app.protocol import signals
from trainer_app.protocol.messages import EvaluateResult, EvaluateTask, PredictResult, PredictTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import checkpoints, start
from trainer_app.runs.folder import RunFolder


def load_entry(predicting: bool = False) -> Entry:
    with preloading():
        from trainer_app.training import inference
    return inference.predict if predicting else inference.evaluate


def _find(agent: Agent, job: Job) -> tuple[str, dict[str, Any]]:
    """The checkpoint, and the config to use it with. Never one from inside the checkpoint: it names code to run."""
    config = job.config
    path = existing_file("ckpt_path", config.ckpt_path)
    folders = [RunFolder(Path(config.run_dir).expanduser())] if config.run_dir else []
    if path is None:
        if not folders:
            raise Refused(f"command={config.command} needs weights.\nGive run_dir, or ckpt_path.")
        folders[0].check()
        if not (newest := start.newest(folders[0], agent.console.warn)):
            raise Refused(
                f"run_dir={config.run_dir} holds no checkpoint.\nGive the folder of a run, or ckpt_path."
            )
        path = str(newest)
    home = Path(path).resolve().parent
    if home.name.startswith(checkpoints.SET_ASIDE):
        home = home.parent
    if home.name == "checkpoints":
        folders.append(RunFolder(home.parent))
    stored = next((folder.read_config() for folder in folders if folder.read("plan")), None)
    return path, saved.adopt(stored, config.raw, job.arguments) if stored else config.raw


def run(agent: Agent, job: Job) -> Outcome:
    checkpoint, raw = agent.share(lambda: _find(agent, job))
    if "data.path" in job.overridden:  # it may differ between nodes
        raw = saved.with_path(raw, raw["data"]["path"], job.config.data.path)
    job = job.with_config(**raw | {"run_dir": job.config.run_dir})
    predicting = job.config.command == "predict"
    with claimed(agent, job) as claim:
        task: EvaluateTask | PredictTask = EvaluateTask(str(claim.own.path), checkpoint)
        if predicting:
            task = PredictTask(str(claim.own.path), checkpoint, str(claim.own.predictions))
        outcome = agent.run(
            load_entry(predicting), task, config=job.config, logs=claim.own.logs, saves=predicting
        )
        claim.unused, folder = outcome.status == "refused", claim.first
        if agent.first and not claim.unused:
            folder.identity()
        if outcome.status == "stopped":
            again = [("continue", job.command(run_dir=folder.location()))] * predicting
            outcome.text = table([("result", f"stopped by {signals.name(outcome.signal)}"), *again])
        elif isinstance(outcome.result, PredictResult):
            earlier = outcome.result.already_done
            outcome.text = table(
                [
                    (
                        "result",
                        f"{folder.location()}/predictions"
                        + f" · {earlier:,} were there already" * bool(earlier),
                    )
                ]
            )
        elif isinstance(outcome.result, EvaluateResult) and agent.first:
            name = f"evaluate-{job.config.split}"
            folder.write(name, asdict(outcome.result))
            result = f"{outcome.result.samples:,} samples · {folder.location() / name}.json"
            outcome.text = table([("result", result), *metric_rows(outcome.metrics)])
        return outcome
