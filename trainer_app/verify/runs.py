"""The four short runs of command=verify.

They are on the layout, on one process, and on the layout again with a stop and then a resume.
"""

import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer_app.config.parse import parse
from trainer_app.config.schema import Config
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.launch.ranks.preload import preloading
from trainer_app.plan.batch import ceil_div, microbatch_is_auto
from trainer_app.protocol import signals
from trainer_app.protocol.console import QuietConsole
from trainer_app.protocol.messages import FitStarted, OutOfMemory, TrainTask
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.verify.trace import Trace, VerifyTask

STEPS = 4
TOO_LARGE = "one device cannot hold a step of this model"
_LATER_RUNS = {
    "reference": "on one process",
    "stopped": "up to the stop",
    "resumed": "after the resume",
}


def load_entry() -> EntryFunction:
    """Imports and returns the function with which the ranks train and record."""
    with preloading():
        from trainer_app.verify import record
    return record.main


@dataclass(frozen=True)
class LayoutRun:
    """What the later runs must know of the first one."""

    global_batch_size: int | None  # None where the config and the loader must go on deciding it
    microbatches: int  # in a step, over all ranks
    obstacle: str  # why one process cannot take the same steps, if it cannot
    steps: int  # fewer than `STEPS` if the whole run is shorter
    max_microbatch: int | None  # set if the microbatch had to shrink to fit in memory
    finer_microbatch: int | None  # for a second sharded run, if there is a smaller one


class FirstRunOutOfMemory(Ended):
    """The run on the user's layout has run out of memory, as training would.

    `fit` is None if it has not come as far as fitting.
    """

    def __init__(self, outcome: Outcome, fit: FitStarted | None) -> None:
        super().__init__(outcome)
        self.fit = fit


@dataclass(frozen=True)
class _Attempt:
    """How a run ended, the limit on the microbatch that it had, and what its ranks reported."""

    outcome: Outcome
    max_microbatch: int | None
    facts: RunFacts


class Runs:
    """Does the short runs, each of which leaves a trace in the scratch folder.

    Every agent calls the same methods, but only the first may `read`.
    """

    def __init__(self, agent: Agent, scratch: Path, start: TrainTask) -> None:
        """`scratch` is on node 0. `start` has the user's checkpoint or initial weights, if any."""
        self._agent = agent
        self._scratch = scratch
        self._start = start
        self.fits_one_device = True  # until the reference run shows otherwise
        own_places = {"run_dir": str(scratch), "logger": {"kind": "csv"}}
        self.config = with_changes(
            parse(agent.config.raw | own_places),
            checkpoint={"monitor": None},
            trainer={
                "max_time": None,
                "enable_progress_bar": False,
                "profiler": None,
                "check_replicas": True,
            },
        )

    def read(self, role: str) -> Trace:
        """Returns the trace of one of the runs."""
        return Trace.read(self._trace_path(role))

    def layout(self) -> LayoutRun:
        """Runs on the user's layout."""
        attempt = self._run_until_it_fits("layout", STEPS, self.config)
        outcome = attempt.outcome
        max_microbatch = attempt.max_microbatch
        if isinstance(outcome.result, OutOfMemory) or outcome.was_killed:
            raise FirstRunOutOfMemory(outcome, self._share_fit(attempt.facts))
        require_finished("layout", outcome)

        def summarize() -> LayoutRun:
            trace = self.read("layout")
            size = trace.size
            if trace.keeps_microbatches:
                size = None
            obstacle = _obstacle_to_one_process(trace, self.config)
            steps = len(trace.steps)
            finer = _finer_microbatch(trace)
            return LayoutRun(size, trace.microbatches, obstacle, steps, max_microbatch, finer)

        return self._agent.rounds.share("the first run", summarize, as_type=LayoutRun)

    def reference(self, layout: LayoutRun) -> str:
        """Runs on one process. Returns why that cannot be done, or an empty text.

        A sharded model that does not fit there runs on its own ranks, with smaller microbatches.
        """
        if layout.obstacle:
            return layout.obstacle
        data: dict[str, Any] = {}
        accumulation: int | str = "auto"
        if layout.global_batch_size:
            data = {"global_batch_size": layout.global_batch_size, "per_device_batch_size": "auto"}
        else:  # it takes the layout's microbatches, one after another
            accumulation = layout.microbatches
        trainer = {"accumulate_grad_batches": accumulation}
        config = with_changes(self.config, data=data, trainer=trainer)
        outcome = self._run_until_it_fits("reference", layout.steps, config, alone=True).outcome
        self.fits_one_device = not _ran_out_of_memory(outcome)
        if not self.fits_one_device and layout.finer_microbatch:
            task = replace(self._start, max_microbatch=layout.finer_microbatch)
            outcome = self._run("reference", layout.steps, config, task)
        if _ran_out_of_memory(outcome):
            return TOO_LARGE
        require_finished("reference", outcome)
        return ""

    def stop_and_resume(self, layout: LayoutRun) -> bool:
        """Runs on the layout again, with a stop halfway and a resume.

        Returns False if there is no step to stop after, or if the run ends by itself before the
        stop, which the first one did not.
        """
        if layout.steps <= 1:
            return False
        stop_after = layout.steps // 2
        task = replace(self._start, max_microbatch=layout.max_microbatch)
        outcome = self._run("stopped", stop_after, self.config, task)
        if outcome.status != "stopped" or self._was_stopped_by_user(stop_after):
            require_finished("stopped", outcome)
            return False

        checkpoint = self._folder("stopped") / "checkpoints" / "last.ckpt"
        task = replace(task, checkpoint=str(checkpoint), same_run=True, init_from=None)
        # The checkpoint is the one that this command has just written, in a folder of its own.
        config = parse(self.config.raw | {"trust_checkpoint": True})
        outcome = self._run("resumed", layout.steps - stop_after, config, task)
        require_finished("resumed", outcome)
        return True

    def _run_until_it_fits(
        self, role: str, steps: int, config: Config, alone: bool = False
    ) -> _Attempt:
        """Runs, and halves the microbatch until it fits where the config leaves that to memory."""
        task = self._start
        while True:
            facts = RunFacts()
            outcome = self._run(role, steps, config, task, facts, alone)
            attempt = _Attempt(outcome, task.max_microbatch, facts)
            if not (_ran_out_of_memory(outcome) and microbatch_is_auto(config)):
                return attempt
            fit = self._share_fit(facts)
            if fit is None or not fit.can_accumulate:
                return attempt
            if fit.microbatch_size is None or fit.microbatch_size == 1:
                return attempt
            task = replace(task, max_microbatch=ceil_div(fit.microbatch_size, 2))

    def _run(
        self,
        role: str,
        steps: int,
        config: Config,
        task: TrainTask,
        facts: RunFacts | None = None,
        alone: bool = False,
    ) -> Outcome:
        """Runs once, quietly: the ranks would print the plan of a run that never happens."""
        folder = self._folder(role)
        if self._agent.first:
            folder.mkdir(exist_ok=True)
        verify_task = VerifyTask(replace(task, folder=str(folder)), str(self._scratch), role, steps)
        return self._agent.ranks.run(
            load_entry(),
            verify_task,
            config,
            QuietConsole(),
            facts=facts,
            saves=role == "stopped",
            alone=alone,
        )

    def _share_fit(self, facts: RunFacts) -> FitStarted | None:
        return self._agent.rounds.share(
            "the microbatch", lambda: facts.fit, as_type=FitStarted | None
        )

    def _was_stopped_by_user(self, stop_after: int) -> bool:
        """Returns whether the stop came from outside, and was not the one that was planned."""

        def decide() -> bool:
            if self._agent.stop_requests.number or not self._trace_path("stopped").exists():
                return True
            return len(self.read("stopped").steps) < stop_after

        return self._agent.rounds.share("who stopped the run", decide)

    def _folder(self, role: str) -> Path:
        """Returns a run's folder. The resumed run goes on in that of the stopped one."""
        if role == "resumed":
            return self._scratch / "stopped"
        return self._scratch / role

    def _trace_path(self, role: str) -> Path:
        return self._scratch / f"{role}.json"


def _obstacle_to_one_process(layout: Trace, config: Config) -> str:
    """Returns why one process cannot run the microbatches that a step must keep, if it cannot."""
    if layout.microbatches == 1 or not layout.keeps_microbatches:
        return ""
    if layout.is_manual:
        return (
            "with manual optimization, one process cannot run "
            f"the {layout.microbatches} microbatches of a step"
        )
    if layout.is_fixed and config.trainer.sync_batchnorm:
        return f"with trainer.sync_batchnorm, this run needs exactly {layout.microbatches} ranks"
    return ""


def _finer_microbatch(layout: Trace) -> int | None:
    """Returns half of a sharded layout's microbatch, if that may be split."""
    if not layout.is_sharded or layout.keeps_microbatches or layout.is_manual:
        return None
    if layout.micro is None or layout.micro == 1:
        return None
    return ceil_div(layout.micro, 2)


def with_changes(config: Config, **sections: dict[str, Any]) -> Config:
    """Returns the config with other values for some keys of the named sections."""
    changed = {name: config.raw[name] | changes for name, changes in sections.items()}
    return parse(config.raw | changed)


def _ran_out_of_memory(outcome: Outcome) -> bool:
    """Returns whether a training step ran out of memory, which the kernel says by SIGKILL."""
    if isinstance(outcome.result, OutOfMemory):
        return not outcome.result.evaluating
    return outcome.was_killed


def require_finished(role: str, outcome: Outcome) -> None:
    """Ends the command, with no verdict, unless the run has finished."""
    if outcome.status == "finished":
        return
    if outcome.status == "stopped":
        number = outcome.signal or signal.SIGTERM
        text = f"stopped by {signals.name(number)}, with no verdict"
        raise Ended(replace(outcome, signal=number, text=text))
    text = ""  # a failure of the first run is one that training would have too
    if role in _LATER_RUNS:
        text = f"verify could not train {_LATER_RUNS[role]}"
    raise Ended(replace(outcome, text=text))
