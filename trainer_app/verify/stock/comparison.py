"""Runs our side and the stock side on one process, with the batches of one rank of the layout."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer_app.config.parse import parse
from trainer_app.config.schema import Config
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.preload import preloading
from trainer_app.plan.whole_batches import stated_size_key
from trainer_app.protocol.console import QuietConsole
from trainer_app.protocol.messages import TrainTask
from trainer_app.verify import verdict
from trainer_app.verify.runs import STEPS, Runs, require_finished, with_changes
from trainer_app.verify.stock import report
from trainer_app.verify.stock.report import Attempt, StockReport
from trainer_app.verify.stock.trace import OURS, STOCK, SideTask, SideTrace

# Without accumulation both sides do the same arithmetic, so next to no rounding is allowed for.
_SAME_ARITHMETIC_TOLERANCE = 1e-6
_FAILURES = {OURS: "our own run on one process failed", STOCK: "stock Lightning failed"}


def _load_entry(side: str) -> EntryFunction:
    with preloading():
        from trainer_app.verify.stock import our_side, stock_side
    if side == OURS:
        return our_side.main
    return stock_side.main


@dataclass(frozen=True)
class _Plan:
    """What one rank of the layout does in a step."""

    accumulation: int
    batch_size: int | None  # None where the user's loader decides it
    keeps_batches: bool
    is_fixed: bool
    tolerance: float
    is_exact: bool  # the same arithmetic gives the same bits
    has_global_loss: bool


class StockComparison:
    """Every agent calls `run`, but only the first starts a process."""

    def __init__(self, agent: Agent, runs: Runs, start: TrainTask) -> None:
        self._agent = agent
        self._runs = runs
        # Stock Lightning cannot go on inside one of our epochs, so both sides begin at step 1.
        self._start = replace(start, checkpoint=None)
        self._plan = agent.rounds.share("the stock comparison", self._make_plan, as_type=_Plan)

    def run(self) -> StockReport:
        """Compares the two. If they differ with accumulation, it compares them without it too."""
        if self._plan.has_global_loss:
            return report.not_compared("stock Lightning cannot train by encode_step and loss_step")
        attempt = self._attempt(self._plan.accumulation)
        differs = self._agent.rounds.share("the stock result", lambda: bool(attempt.difference))
        single = None
        if differs and attempt.accumulation > 1:
            single = self._attempt(accumulation=1)

        def conclude() -> StockReport:
            if single:
                return report.of_accumulation(attempt, single)
            return report.of_attempt(attempt)

        return self._agent.rounds.share("the stock report", conclude, as_type=StockReport)

    def _make_plan(self) -> _Plan:
        layout = self._runs.read("layout")
        config = self._runs.config
        batch_size = layout.micro
        is_loaders_own = not config.data.datasets and config.data.rebatch is not True
        if is_loaders_own and not stated_size_key(config):
            batch_size = None
        return _Plan(
            accumulation=layout.accumulation,
            batch_size=batch_size,
            keeps_batches=layout.keeps_batches,
            is_fixed=layout.is_fixed,
            tolerance=verdict.tolerance(replace(layout, world=1), config.trainer),
            is_exact=verdict.is_exact(layout, config.trainer),
            has_global_loss=layout.has_global_loss,
        )

    def _attempt(self, accumulation: int) -> Attempt:
        """Runs both sides. Only the first agent gets their traces."""
        config = self._config(accumulation)
        with tempfile.TemporaryDirectory(prefix="trainer_app-verify-") as name:
            scratch = Path(name)
            error = self._run_side(OURS, config, accumulation, scratch)
            if not error:
                error = self._run_side(STOCK, config, accumulation, scratch)
            ours = SideTrace.read(scratch, OURS)
            stock = SideTrace.read(scratch, STOCK)

        if self._agent.first and not error and not ours.steps:
            error = "the run takes no step"
        tolerance = self._plan.tolerance
        if accumulation == 1 and self._plan.is_exact:
            tolerance = _SAME_ARITHMETIC_TOLERANCE
        return Attempt(ours, stock, accumulation, self._plan.batch_size, tolerance, error)

    def _run_side(self, side: str, config: Config, accumulation: int, scratch: Path) -> str:
        """Runs one side, and returns why it failed, or an empty text."""
        folder = scratch / side
        folder.mkdir()
        task = SideTask(
            train=replace(self._start, folder=str(folder)),
            folder=str(scratch),
            side=side,
            steps=STEPS,
            accumulation=accumulation,
            batch_size=self._plan.batch_size,
            keeps_batches=self._plan.keeps_batches,
            is_fixed=self._plan.is_fixed,
        )
        outcome = self._agent.ranks.run(_load_entry(side), task, config, QuietConsole(), alone=True)
        if outcome.status in ("failed", "refused") and outcome.cause != "lost":
            first_line = (outcome.error or "").partition("\n")[0]
            return f"{_FAILURES[side]}: {first_line}"
        require_finished(side, outcome)
        return ""

    def _config(self, accumulation: int) -> Config:
        """Returns the config of one process that takes so many of the layout's microbatches."""
        config = self._runs.config
        data: dict[str, Any] = {}
        if self._plan.batch_size:
            data["global_batch_size"] = self._plan.batch_size * accumulation
            data["per_device_batch_size"] = "auto"
        if self._plan.is_fixed:
            data["microbatches_per_step"] = accumulation
        data["num_workers"] = {  # several would decide the order of an iterable's samples
            split: number if number == "auto" else min(number, 1)
            for split, number in config.data.num_workers.items()
        }
        trainer = {
            "accumulate_grad_batches": accumulation,
            "compile": False,  # a compiled step draws other random numbers, and rounds differently
            "sync_batchnorm": False,
        }
        raw = with_changes(config, data=data, trainer=trainer).raw

        # Each side would round a share of an epoch in its own unit.
        dropped = ["overfit_batches"]
        if isinstance(config.trainer.extra.get("limit_train_batches"), float):
            dropped.append("limit_train_batches")
        kept = {name: value for name, value in raw["trainer"].items() if name not in dropped}
        return parse(raw | {"trainer": kept})
