"""Judges the traces of our side and of the stock side, and words the result."""

from dataclasses import dataclass

from trainer_app.phrases import count
from trainer_app.verify import verdict
from trainer_app.verify.differences import first_differing_step
from trainer_app.verify.stock.trace import SideTrace
from trainer_app.verify.trace import Cause
from trainer_app.verify.verdict import Difference

# The documented differences from stock Lightning, by their kinds in `SideTrace.known`.
_KNOWN = {
    "weight": "stock Lightning ignores the returned weight, and weighs a step's batches alike",
    "short_step": "an epoch ends with a short step, which stock Lightning weighs as a full one",
    "drop_last": "drop_last leaves out a short step here, and only a short batch in stock",
    "left_out": "a step has an uneven batch or one without a loss, which stock weighs as any other",
    "batch_hooks": (
        "on_train_batch_start and on_train_batch_end run once per step here, "
        "and once per batch in stock"
    ),
    "closure": "the optimizer's closure covers the whole step here, and its last batch in stock",
    "buffers": "a step keeps the buffers of its first microbatch here, and stock updates with each",
    "manual_steps": "global_step counts a step once here, and each optimizer.step() in stock",
}
# What one side was made to do as the other does, by the kinds in `SideTrace.adjustments`.
_ADJUSTMENTS = {
    "recut": "the config has the batch sampler's batches cut anew, and stock was given that cut",
    "bulk": "__getitems__ draws random numbers, so the real run calls it for one sample at a time",
    "set_epoch": "set_epoch was called on the data for stock too, which calls only a sampler's",
}


@dataclass(frozen=True)
class StockReport:
    """What the comparison with stock Lightning has found."""

    text: str  # for the row "stock"
    reservation: str = ""  # for the row "result", unless the two are simply the same
    fault: Difference | None = None


@dataclass(frozen=True)
class Attempt:
    """Both sides' steps, with one number of batches in a step."""

    ours: SideTrace
    stock: SideTrace
    accumulation: int
    batch_size: int | None
    tolerance: float
    error: str = ""  # why a side did not come to its end

    @property
    def difference(self) -> Difference | None:
        """The first thing that differs, as far as both sides came."""
        if differing := first_differing_step(self.ours, self.stock, self.tolerance):
            pair = differing.pair
            details = list(differing.details)
            if not pair.has_same_learning_rates:
                details.append(
                    f"the learning rates are {pair.first.rates} against {pair.later.rates}"
                )
            kind = "stock_unknown" if pair.first.batches == pair.later.batches else "stock_data"
            return Difference(pair.first.step, details, [Cause(kind)])
        if self.error:
            return None

        taken = len(self.ours.steps), len(self.stock.steps)
        if taken[0] != taken[1]:
            detail = f"the run ends after {count(taken[0], 'step')} against {taken[1]}"
            return Difference(min(taken) + 1, [detail], [Cause("stock_unknown")])
        lengths = self.ours.steps_per_epoch, self.stock.steps_per_epoch
        if lengths[0] and lengths[1] and lengths[0] != lengths[1]:
            detail = f"an epoch has {count(lengths[0], 'step')} against {lengths[1]:,}"
            return Difference(min(lengths[0], lengths[1]) + 1, [detail], [Cause("stock_data")])
        return None

    def reasons_for(self, difference: Difference) -> list[str]:
        """Returns the documented differences that can show by the step of that difference."""
        known = self.ours.known | self.stock.known
        return [_KNOWN[kind] for kind, step in known.items() if step and step <= difference.step]

    def describe_steps(self) -> str:
        """Returns what was run, such as "4 steps of 2 batches × 8"."""
        text = f"{count(len(self.ours.steps), 'step')} of {count(self.accumulation, 'batch')}"
        if self.batch_size:
            text += f" × {self.batch_size:,}"
        return text

    def describe_agreement(self) -> str:
        """Returns how closely the two sides agree."""
        gap = max(verdict.largest_gaps(self.ours, self.stock).values())
        closeness = f"within {gap:.1e}"
        if gap == 0 and not any(step.unequal for step in self.stock.steps):
            closeness = "to the last bit"
        lines = [f"the same batches, losses and weights in {self.describe_steps()}, {closeness}"]
        for kind in self.ours.adjustments + self.stock.adjustments:
            lines.append(f"but {_ADJUSTMENTS[kind]}")
        return "\n".join(lines)


def not_compared(reason: str) -> StockReport:
    """Returns the report for a module that could not be run on both sides."""
    return StockReport(f"not compared: {reason}", "stock Lightning was not compared")


def of_attempt(attempt: Attempt) -> StockReport:
    """Returns the report on one attempt."""
    if difference := attempt.difference:
        return _of_difference(attempt, difference, difference.causes)
    if attempt.error:
        return not_compared(attempt.error)
    lines = [attempt.describe_agreement()]
    known = attempt.ours.known | attempt.stock.known
    lines += [f"later steps may differ, as documented: {_KNOWN[kind]}" for kind in known]
    reservation = ""
    if attempt.ours.adjustments or attempt.stock.adjustments:
        reservation = "stock Lightning agrees only as its line says"
    return StockReport("\n".join(lines), reservation)


def of_accumulation(accumulated: Attempt, single: Attempt) -> StockReport:
    """Returns the report on an attempt that differs, and on a second one without accumulation."""
    difference = accumulated.difference
    assert difference is not None
    if single.difference:
        return of_attempt(single)
    if single.error:
        report = _of_difference(accumulated, difference, difference.causes)
        first_line = f"not compared without accumulation: {single.error}"
    else:
        report = _of_difference(accumulated, difference, [Cause("stock_counters")])
        first_line = single.describe_agreement()
    return StockReport(f"{first_line}\n{report.text}", report.reservation, report.fault)


def _of_difference(attempt: Attempt, difference: Difference, causes: list[Cause]) -> StockReport:
    """Returns a fault with those causes, unless something documented explains the difference."""
    text = f"not the same in {attempt.describe_steps()}"
    reasons = attempt.reasons_for(difference)
    if not reasons:
        return StockReport(text, fault=Difference(difference.step, difference.what, causes))
    lines = [f"{text}: in step {difference.step:,}, {difference.what[0]}"]
    lines += [f"as documented, {reason}" for reason in reasons]
    return StockReport("\n".join(lines), "stock Lightning differs in a documented way")
