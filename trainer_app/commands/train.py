"""command=train: trains, and starts the ranks again after a crash or with a finer split."""

import os
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer_app.commands.claim import Claim, claimed, existing_file
from trainer_app.commands.job import Job
from trainer_app.config import secrets
from trainer_app.errors import Failed, Refused
from trainer_app.launch.agent import Agent
from trainer_app.launch.child import Entry
from trainer_app.launch.facts import RunFacts
from trainer_app.launch.preload import preloading
from trainer_app.plan.batch import ceil_div, fits_itself
from trainer_app.plan.plan import table
from trainer_app.protocol import codec, signals
from trainer_app.protocol.messages import (
    FindMicrobatchTask,
    FitStarted,
    MicrobatchFound,
    OutOfMemory,
    RunSummary,
    TrainResult,
    TrainTask,
)
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.runs import changes, checkpoints, start
from trainer_app.runs.folder import RunFolder

_WAYS_OUT = "Use trainer.precision=bf16-mixed, activation checkpointing, a smaller input or a smaller model."


def load_entry() -> Entry:
    with preloading():
        from trainer_app.training import fit
    return fit.main


def run(agent: Agent, job: Job) -> Outcome:
    with claimed(agent, job) as claim:
        if result := agent.share(lambda: finished_result(job, claim.first)):
            return already_finished(result, claim.first)
        facts = RunFacts()
        try:
            outcome = _train(agent, job, claim, facts)
        except Ended as ended:
            outcome = ended.outcome
        if outcome.status in ("refused", "stopped"):
            begun = facts.begun
            with suppress(
                Ended
            ):  # a node that is lost by now changes nothing about how the job ended
                begun = agent.share(lambda: facts.begun)
            claim.unused = not begun
        if agent.first and not claim.unused:
            _record(facts, job, claim.first, outcome)
        return outcome


def finished_result(job: Job, folder: RunFolder) -> dict[str, Any] | None:
    """The result of a run that needs no more training. Refuses a change to what a run with a checkpoint trains."""
    saved, result = folder.read_config(), folder.read("result")
    finished = result.get("status") == "finished"
    if saved is not None and (finished or checkpoints.candidates(folder.checkpoints)):
        changes.check(saved, job.config, folder.read("plan"), folder.path)
        if (
            finished
            and not changes.is_longer(saved, job.config)
            and not start.goes_back(job.config, folder)
        ):
            return result
    start.check_checkpoints_exist(job.config, folder)
    return None


def already_finished(result: dict[str, Any], folder: RunFolder) -> Outcome:
    value = {
        "step": result["global_step"],
        "samples": result["samples_seen"],
        "metrics": result["metrics"],
    }
    text = f"{folder.path} has already finished, at step {value['step']:,}."
    text += " Raise trainer.max_steps or trainer.max_epochs to go on."
    return Outcome(
        "finished",
        result=RunSummary(value["step"], value["metrics"]),
        text=table([("result", text), *metric_rows(value["metrics"])]),
    )


def metric_rows(metrics: Mapping[str, float | None]) -> list[tuple[str, str]]:
    shown = [f"{name} {value:.6g}" for name, value in metrics.items() if value is not None]
    return [("metrics", (" · " if len(shown) <= 4 else "\n").join(shown))] if shown else []


def _starting_point(agent: Agent, job: Job, folder: RunFolder, process: str) -> dict[str, Any]:
    """The folder's own checkpoint comes first, so that the same command goes on with a run that it branched off."""
    config = job.config
    if displacement := folder.displacement():
        raise Failed(displacement)
    start.check_checkpoints_exist(config, folder)
    identity = start.job_identity(folder, os.environ, process)
    where = {
        "folder": str(folder.path),
        "folder_descriptor": folder.descriptor,
        "sweep": job.sweep,
        "job_id": identity,
    }
    if not checkpoints.candidates(folder.checkpoints):
        given = existing_file("ckpt_path", config.ckpt_path)
        return where | {
            "checkpoint": given,
            "init_from": existing_file("init_from", config.init_from),
        }
    if start.names_new_checkpoint(config, folder):
        own = Path(existing_file("ckpt_path", config.ckpt_path) or "")
        if not start.is_rewind(config, folder):
            raise Refused(
                f"{folder.path} already holds a run.\nGive ckpt_path a new run_dir, or leave it out to continue."
            )
        if not checkpoints.is_whole(own):
            raise Refused(f"ckpt_path={config.ckpt_path} is damaged.\nGive another checkpoint.")
    else:
        own = start.newest(folder, agent.console.warn) or Path()
    path = folder.path / "checkpoints" / own.name
    return where | {
        "checkpoint": str(path),
        "same_run": True,
        "trusted": start.was_saved_by(identity, own, folder),
    }


def _train(agent: Agent, job: Job, claim: Claim, facts: RunFacts) -> Outcome:
    config, restarts, process = job.config, 0, uuid.uuid4().hex
    fitted = agent.share(lambda: claim.first.read("plan").get("fitted_batch_size"))
    while True:
        task = TrainTask(
            **agent.share(lambda: _starting_point(agent, job, claim.first, process)),
            max_microbatch=fitted,
        )
        outcome = agent.run(load_entry(), task, facts=facts, logs=claim.own.logs, saves=True)
        if not outcome.retryable:
            return outcome
        shared, asked = agent.share(lambda: (facts, agent.requests.number))
        if outcome.cause == "memory":
            if not (
                fitted := _finer(agent, job, outcome, codec.convert(shared, RunFacts).fit, task)
            ):
                return outcome
        elif restarts < config.launcher.max_restarts and not asked:
            restarts += 1
            agent.console.conclude(outcome)
            agent.console.line(
                f"restarting from the last checkpoint ({restarts} of {config.launcher.max_restarts})"
            )
        else:
            return outcome


def _finer(
    agent: Agent, job: Job, outcome: Outcome, fit: FitStarted | None, task: TrainTask
) -> int | None:
    """A smaller microbatch to try. Where there is none, the outcome gets the ways out."""
    assert isinstance(outcome.result, OutOfMemory)
    config, size, step = job.config, fit.microbatch_size if fit else 0, outcome.result.step
    fitted, advice = 0, f"Not even one sample fits. {_WAYS_OUT}"
    if outcome.result.evaluating and (
        config.data.eval_batch_size != "auto" or not config.data.datasets
    ):
        advice = "Lower data.eval_batch_size."
    elif fit is None:
        advice = f"The model itself does not fit. {_WAYS_OUT}"
    elif size > 1 and not fit.can_accumulate:
        advice = f"Manual optimization cannot accumulate, so add devices or lower the batch. Or: {_WAYS_OUT}"
    elif size > 1 and not fits_itself(config):
        advice = "Set data.per_device_batch_size and trainer.accumulate_grad_batches to auto; the run stays the same."
    elif size > 1 and task.max_microbatch is None and step <= fit.first_step + 1:
        agent.console.line(
            f"out of memory with {size} samples per device: looking for the largest microbatch that fits"
        )
        started = time.monotonic()
        with preloading():
            from trainer_app.training import find_microbatch
        search = agent.run(find_microbatch.main, FindMicrobatchTask(task, size))
        if not isinstance(search.result, MicrobatchFound):
            vars(outcome).update(vars(search))
            return None
        if fitted := search.result.size:
            agent.console.line(
                f"{fitted} fit (found in {time.monotonic() - started:.1f} s); starting again"
            )
    elif size > 1:
        fitted = ceil_div(size, 2)
        agent.console.line(
            f"out of memory after step {step:,} with {size} samples per device: "
            f"restarting from the last checkpoint with at most {fitted}, which is the same run"
        )
    if not fitted:
        outcome.error, outcome.trace = f"out of memory: {outcome.error}\n{advice}", None
    return fitted


def _record(facts: RunFacts, job: Job, folder: RunFolder, outcome: Outcome) -> None:
    """Writes result.json and the closing lines. A rank that failed reported nothing, so its last facts stand in."""
    earlier, location = folder.read("result"), folder.location()
    known = {
        "step": earlier.get("global_step", 0),
        "samples": earlier.get("samples_seen", 0),
        "metrics": {},
    }
    value: dict[str, Any] = known | {"metrics": facts.metrics}
    if facts.step:
        value |= {"step": facts.step, "samples": facts.samples}
    if isinstance(outcome.result, TrainResult):
        value |= asdict(outcome.result)
    status = "failed" if outcome.error else outcome.status
    result = {
        "status": status,
        "global_step": value["step"],
        "samples_seen": value["samples"],
        "metrics": value["metrics"],
    }
    try:
        folder.identity()
        if folder.read_config() is None:
            folder.write_config(job.config.raw)
        folder.write("result", result | {"error": secrets.mask(outcome.error)})
    except OSError as error:
        outcome.status, outcome.error = (
            "failed",
            outcome.error or f"cannot write the result to {location}: {error.strerror}.",
        )
    rows = []
    if outcome.status == "finished":
        rows = [
            (
                "result",
                f"finished at step {value['step']:,} · {value['samples']:,} samples · {location}",
            )
        ]
    elif outcome.status == "stopped":
        why = signals.name(outcome.signal) if outcome.signal else "trainer.max_time"
        saved = "saved" if value.get("saved") else "not saved"
        rows = [("result", f"stopped by {why} at step {value['step']:,} · {saved} · {location}")]
    rows += metric_rows(value["metrics"]) if rows else []
    if (
        outcome.status != "finished"
        and checkpoints.candidates(folder.checkpoints)
        and not job.sweep
    ):
        rows.append(("continue", job.command(run_dir=location)))
    outcome.text = table(rows)
    outcome.result = RunSummary(value["step"], value["metrics"])
