"""The four short runs: on the layout, on one process, and on the layout again with a stop and a resume."""

import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer_app.config.parse import parse
from trainer_app.config.schema import Config
from trainer_app.launch.agent import Agent
from trainer_app.launch.child import Entry
from trainer_app.launch.facts import RunFacts
from trainer_app.launch.preload import preloading
from trainer_app.plan.batch import ceil_div, fits_itself
from trainer_app.protocol import codec, signals
from trainer_app.protocol.console import Quiet
from trainer_app.protocol.messages import OutOfMemory, TrainTask
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.verify.trace import Trace, VerifyTask

STEPS = 4
_DOING = {
    "layout": "on the layout",
    "reference": "on one process",
    "stopped": "up to the stop",
    "resumed": "after the resume",
}


def load_entry() -> Entry:
    with preloading():
        from trainer_app.verify import record
    return record.main


def _changed(config: Config, **groups: dict[str, Any]) -> Config:
    return parse(
        config.raw | {name: config.raw[name] | changes for name, changes in groups.items()}
    )


def _out_of_memory(outcome: Outcome) -> bool:
    """The kernel's way of saying so is SIGKILL."""
    if outcome.cause == "memory":
        return isinstance(outcome.result, OutOfMemory) and not outcome.result.evaluating
    return outcome.cause == "crash" and "SIGKILL" in (outcome.error or "")


@dataclass
class Runs:
    """Every agent calls the same methods. Only the first may `read`."""

    agent: Agent
    scratch: Path  # node 0's
    start: dict[str, str | None]  # the checkpoint or the initial weights that the user gave
    fitted: int | None = None

    def __post_init__(self) -> None:
        self.facts = RunFacts()
        trainer = {
            "max_time": None,
            "enable_progress_bar": False,
            "profiler": None,
            "check_replicas": True,
        }
        self.config = _changed(
            self.agent.config, logger={"kind": "csv"}, checkpoint={"monitor": None}, trainer=trainer
        )

    def read(self, role: str) -> Trace:
        return Trace.read(self.scratch / f"{role}.json")

    def _run(self, role: str, steps: int, config: Config, **where: Any) -> Outcome:
        """What the ranks print is left out: it would be the plan of a run that never happens, four times."""
        agent = self.agent
        folder = self.scratch / ("stopped" if role == "resumed" else role)
        if agent.first:
            folder.mkdir(exist_ok=True)
        task = VerifyTask(TrainTask(str(folder), **where), str(self.scratch), role, steps)
        self.facts = RunFacts()
        return agent.run(
            load_entry(),
            task,
            config=config,
            console=Quiet(),
            facts=self.facts,
            saves=role == "stopped",
            alone=role == "reference",
        )

    def _require(self, role: str, outcome: Outcome) -> None:
        if outcome.status == "stopped":
            number = outcome.signal or signal.SIGTERM
            raise Ended(
                replace(
                    outcome,
                    signal=number,
                    text=f"stopped by {signals.name(number)}, with no verdict",
                )
            )
        if outcome.status != "finished":
            raise Ended(
                replace(outcome, text=f"verify could not train {_DOING[role]}" * (role != "layout"))
            )

    def _fitting(self, role: str, steps: int, config: Config) -> tuple[Outcome, int | None]:
        """Halves the microbatch until it fits, where the config leaves it to memory."""
        fitted = None
        while True:
            outcome = self._run(role, steps, config, max_microbatch=fitted, **self.start)
            if not (_out_of_memory(outcome) and fits_itself(config)):
                return outcome, fitted
            fit = codec.convert(self.agent.share(lambda: self.facts), RunFacts).fit
            if fit is None or fit.microbatch_size == 1 or not fit.can_accumulate:
                return outcome, fitted
            fitted = ceil_div(fit.microbatch_size, 2)

    def layout(self) -> tuple[int, int]:
        """Returns G, and the number of steps, which is less than `STEPS` in a shorter run."""
        outcome, self.fitted = self._fitting("layout", STEPS, self.config)
        self._require("layout", outcome)
        size, steps = self.agent.share(
            lambda: ((trace := self.read("layout")).size, len(trace.steps))
        )
        return size, steps

    def reference(self, size: int, steps: int) -> bool:
        """False if one device cannot hold it, however the step is cut."""
        data = {"global_batch_size": size, "per_device_batch_size": "auto"}
        config = _changed(self.config, data=data, trainer={"accumulate_grad_batches": "auto"})
        outcome, _ = self._fitting("reference", steps, config)
        if _out_of_memory(outcome):
            return False
        self._require("reference", outcome)
        return True

    def stop_and_resume(self, stop: int, steps: int) -> bool:
        """False if the run ended by itself before the stop, which the first one did not."""
        outcome = self._run("stopped", stop, self.config, max_microbatch=self.fitted, **self.start)
        if outcome.status != "stopped" or self.agent.share(lambda: self._is_cut_short(stop)):
            self._require("stopped", outcome)
            return False
        where = {
            "checkpoint": str(self.scratch / "stopped" / "checkpoints" / "last.ckpt"),
            "same_run": True,
        }
        # The checkpoint is the one that this command has just written, in a folder of its own.
        trusting = parse(self.config.raw | {"trust_checkpoint": True})
        self._require(
            "resumed",
            self._run("resumed", steps - stop, trusting, max_microbatch=self.fitted, **where),
        )
        return True

    def _is_cut_short(self, stop: int) -> bool:
        """Whether the stop was the user's, and not ours."""
        began = (self.scratch / "stopped.json").exists()
        return (
            bool(self.agent.requests.number) or not began or len(self.read("stopped").steps) < stop
        )
