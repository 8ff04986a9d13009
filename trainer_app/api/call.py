"""Carries out one call of `trainer_app.run`, with the caller's process as the agent."""

import math
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig

from trainer_app.api import caller_state, spawned_ranks, weights
from trainer_app.api.objects import CUSTOM_DATA, GivenObjects, with_given_data
from trainer_app.api.own_rank import OwnRank
from trainer_app.api.result import Result, RunError
from trainer_app.commands import command_line, dispatch
from trainer_app.commands.job import PROGRAM, Job, split
from trainer_app.config import verbatim
from trainer_app.config.schema import Config
from trainer_app.errors import Failed, Refused
from trainer_app.launch import hardware
from trainer_app.plan.topology import Topology, detect
from trainer_app.protocol import forking
from trainer_app.protocol.console import Console, Event
from trainer_app.protocol.messages import (
    EvaluateResult,
    ExportResult,
    JobSubmitted,
    RunSummary,
    TrainResult,
)
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.runs import checkpoints
from trainer_app.runs.folder import RunFolder

_COMMANDS_WITHOUT_RANKS = ("plan", "report", "import")
_one_call_at_a_time = threading.Lock()


def run(overrides: Sequence[str], model: Any, data: Any, callbacks: Iterable[Any]) -> Result:
    """See `trainer_app.run`."""
    if not _one_call_at_a_time.acquire(blocking=False):
        raise RunError(
            "trainer_app.run is already running in this process.\nWait for it to return.", 2
        )
    call = _Call()
    try:
        with caller_state.preserved(), forking.forbidden():
            outcome = call.run(overrides, GivenObjects(model, data, callbacks))
    except (Failed, Ended) as error:
        outcome = Outcome.of(error)
    except KeyboardInterrupt:
        outcome = Outcome("stopped", signal=signal.SIGINT)
    finally:
        _one_call_at_a_time.release()

    if outcome.status in ("finished", "stopped"):
        return _result(outcome)
    message = outcome.error or "the job failed."
    if outcome.cause == "exception" and call.exception is None:
        message = f"{message}\n\n{outcome.trace or ''}".strip()
    raise RunError(message, outcome.exit_status, _run_dir(outcome)) from call.exception


class _Call:
    """One call. `exception` is what the user's code raised, if it ran in this process."""

    def __init__(self) -> None:
        self.exception: BaseException | None = None
        self._console = _ConsoleWithoutLastError()

    def run(self, overrides: Sequence[str], given: GivenObjects) -> Outcome:
        typed = _checked(overrides)
        arguments = given.with_config_groups(typed)
        sys.path.insert(0, os.getcwd())

        def run_job(composed: DictConfig) -> Outcome:
            given.describe_in(composed)
            job = command_line.job_of(composed, arguments, self._console)
            job = _PythonJob(job.config, job.arguments, typed=typed, given=given.argument_names)
            outcome = self._execute(job, given)
            given.remember(_run_dir(outcome))
            return outcome

        return command_line.under_hydra(arguments, run_job)

    def _execute(self, job: Job, given: GivenObjects) -> Outcome:
        config = job.config
        if config.command in _COMMANDS_WITHOUT_RANKS:
            return dispatch.execute(job, self._console)
        topology = detect(config, os.environ)
        if config.command == "export":
            topology = Topology("local", nodes=1, devices=1)
        if topology.role not in ("agent", "rehearse"):
            _refuse_what_cannot_travel(config, given, topology)
            return dispatch.execute(job, self._console)

        if _runs_in_this_process(config, topology):
            with OwnRank(config, given) as own_rank:
                outcome = dispatch.execute(job, self._console)
            self.exception = own_rank.exception
            has_weights = own_rank.has_trained
        else:
            with spawned_ranks.supplied(config, given, topology) as folder:
                outcome = dispatch.execute(job, self._console)
                has_weights = spawned_ranks.take_weights(folder, given.model)

        has_finished_before = outcome.status == "finished" and not has_weights
        if config.command == "train" and given.model is not None and has_finished_before:
            result = _result(outcome)
            if result.global_step:
                weights.load_checkpoint(given.model, result, config.trust_checkpoint)
        return outcome


def _checked(overrides: Sequence[str]) -> list[str]:
    """Returns the arguments as Hydra is to read them, and refuses those that give no one result."""
    for override in overrides:
        if not isinstance(override, str):
            raise Refused(
                f"an override must be a text, and {override!r:.60} is a {type(override).__name__}."
                '\nWrite trainer_app.run("KEY=VALUE", "KEY=VALUE", model=..., data=...).'
            )
    arguments = [verbatim.quote(override) for override in overrides]
    flags, kept = split(arguments)
    for argument in arguments:
        if argument in ("-m", "--multirun") or argument.lstrip("+") == "hydra.mode=MULTIRUN":
            raise Refused(
                "trainer_app.run makes one run, and no sweep.\n"
                f"Call it in a loop, or sweep with {PROGRAM} -m."
            )
        if argument not in flags and argument not in kept:
            raise Refused(
                f"trainer_app.run takes no {argument}.\nUse that flag on the command line."
            )
    return [*flags, *kept]  # Hydra takes no flag between two overrides


def _refuse_what_cannot_travel(config: Config, given: GivenObjects, topology: Topology) -> None:
    if given.by_key or spawned_ranks.named_in_main(config):
        raise Refused(
            f"with {topology.launcher}, the job starts elsewhere from its config, so it cannot "
            "take objects or classes of this process.\nPut the classes in a module and name them "
            "with _target_, or start this script itself on each node."
        )


def _runs_in_this_process(config: Config, topology: Topology) -> bool:
    """Returns whether the job has one rank, which this process can be."""
    if config.command in ("verify", "doctor") or topology.count > 1:
        return False
    if dist.is_initialized():  # the rank needs torch's default group for itself
        return False
    return (topology.devices or hardware.usable_gpus(config.trainer)) <= 1


@dataclass(frozen=True)
class _PythonJob(Job):
    """A job that gives its command as a call, since no command line can give it objects."""

    typed: list[str] = field(default_factory=list)
    given: list[str] = field(default_factory=list)  # the names of those arguments

    @property
    def as_typed(self) -> str:
        return self.command()

    def adopt(self, saved_config: dict[str, Any]) -> dict[str, Any]:
        """Given data replaces the run's own, and leaves its settings, such as data.collate_fn."""
        typed_keys = Job(self.config, self.typed).overridden
        if "data" not in self.given or "data" in typed_keys or "experiment" in typed_keys:
            return super().adopt(saved_config)
        arguments = [argument for argument in self.arguments if argument != CUSTOM_DATA]
        raw = Job(self.config, arguments).adopt(saved_config)
        return raw | {"data": with_given_data(raw["data"], self.config.raw["data"])}

    def command(self, *without: str, **changes: object) -> str:
        command = Job(self.config, self.typed).command(*without, **changes)
        if any(name.startswith("launcher") for name in changes):  # advice on other machines
            return command
        arguments = [repr(argument) for argument in shlex.split(command.removeprefix(PROGRAM))]
        arguments += [f"{name}=..." for name in self.given]
        return f"trainer_app.run({', '.join(arguments)})"


class _ConsoleWithoutLastError(Console):
    """Shows an error only if the job goes on after it. The last one is raised."""

    def __init__(self) -> None:
        super().__init__()
        self._held_back: Outcome | None = None

    def show(self, event: Event) -> None:
        if earlier := self._held_back:
            self._held_back = None
            super().conclude(earlier)
        super().show(event)

    def conclude(self, outcome: Outcome) -> None:
        if outcome.text:
            self.line(outcome.text)
        if outcome.error:
            self._held_back = Outcome(outcome.status, outcome.error, trace=outcome.trace)


def _run_dir(outcome: Outcome) -> Path | None:
    if outcome.run_dir is None or not os.path.exists(outcome.run_dir):
        return None
    return Path(outcome.run_dir).absolute()


def _result(outcome: Outcome) -> Result:
    run_dir = _run_dir(outcome)
    checkpoint = None
    step = 0
    if run_dir:
        folder = RunFolder(run_dir)
        checkpoint = next(iter(checkpoints.candidates(folder.checkpoints)), None)
        step = folder.read("result").get("global_step", 0)

    status: Any = outcome.status
    match outcome.result:
        case RunSummary() | TrainResult() | ExportResult():
            step = outcome.result.step
        case EvaluateResult():
            step = outcome.result.global_step
        case JobSubmitted():
            status = "submitted"
    metrics = {
        name: math.nan if value is None else value for name, value in outcome.metrics.items()
    }
    return Result(status, run_dir, step, metrics, checkpoint)
