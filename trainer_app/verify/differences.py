"""Finds the first step in which two runs' traces differ, and describes what differs in it."""

import math
from dataclasses import dataclass
from typing import Protocol

from trainer_app.verify.trace import NO_DIGEST, StepTrace

# A single step may exceed the tolerance by this factor, since rounding can put one activation on
# the other side of a ReLU.
_OUTLIER_FACTOR = 10
_LARGEST_OUTLIER = 0.25


class Recorded(Protocol):
    """The steps of a run, and the gaps of its initial weights."""

    initial: dict[str, float]
    steps: list[StepTrace]


@dataclass(frozen=True)
class StepPair:
    """The same step in the first run and in a later one, whose trace has the gaps between them."""

    first: StepTrace
    later: StepTrace

    @property
    def overflowed(self) -> bool:
        """Whether a gradient scaler skipped the step in either run."""
        return self.first.overflowed or self.later.overflowed

    @property
    def loss_gap(self) -> float:
        """The relative distance between the losses, or 0 if either is not finite."""
        distance = abs(self.first.loss - self.later.loss)
        if 0 < distance < math.inf:
            return distance / max(self.first.loss_size, self.later.loss_size)
        return 0.0

    @property
    def has_same_samples(self) -> bool:
        """Whether both runs took the same samples, by index and by content."""
        return self.has_same_indices and not self.changed_samples

    @property
    def changed_samples(self) -> list[str]:
        """The indices of the samples whose content differs, given that the indices agree."""
        changed = []
        for (index, first), (_, later) in zip(self.first.samples, self.later.samples, strict=True):
            if first != later and NO_DIGEST not in (first, later):
                changed.append(index)
        return changed

    @property
    def has_same_indices(self) -> bool:
        """Whether both runs took the samples with the same indices."""
        return _indices(self.first) == _indices(self.later)

    @property
    def has_same_learning_rates(self) -> bool:
        """Whether the learning rates agree to within rounding."""
        rates = zip(self.first.rates, self.later.rates, strict=False)
        return all(math.isclose(first, later, rel_tol=1e-6) for first, later in rates)


@dataclass(frozen=True)
class DifferingStep:
    """A step in which two runs differ, with a line for each thing that does."""

    pair: StepPair
    details: list[str]


def pair_steps(first: Recorded, later: Recorded) -> list[StepPair]:
    """Returns the steps that both runs took."""
    first_steps = {step.step: step for step in first.steps}
    return [
        StepPair(first_steps[step.step], step) for step in later.steps if step.step in first_steps
    ]


def first_differing_step(
    first: Recorded, later: Recorded, tolerance: float
) -> DifferingStep | None:
    """Returns the first step that differs by more than `tolerance`. 0 asks for the same bits."""
    pairs = pair_steps(first, later)
    outlier_tolerance = min(tolerance * _OUTLIER_FACTOR, _LARGEST_OUTLIER)
    gradient_tolerance = outlier_tolerance
    if _gradients_differ_in_most_steps(pairs, tolerance):
        gradient_tolerance = tolerance

    optimizers_are_in_step = True
    for pair in pairs:
        details = []
        if not pair.has_same_samples:
            details.append(_describe_samples(pair))
        details += _describe_batches(pair)
        if pair.later is later.steps[0]:
            details += _describe_gaps("the initial", later.initial, tolerance)
        if pair.loss_gap > tolerance:
            details.append(f"the loss is {pair.first.loss:.8g} against {pair.later.loss:.8g}")
        if not pair.overflowed:
            details += _describe_gaps("the gradient of", pair.later.gradients, gradient_tolerance)

        if pair.first.overflowed != pair.later.overflowed:
            optimizers_are_in_step = False  # only one of them has taken this step
        if not details and optimizers_are_in_step:
            details += _describe_gaps("the update of", pair.later.weights, outlier_tolerance)
            details += _describe_gaps("the buffer", pair.later.buffers, outlier_tolerance)
            details += _describe_gaps("the frozen", pair.later.frozen, tolerance)
        if not details and tolerance == 0 and pair.later.unequal:
            details.append(f"{pair.later.unequal[0]} differs in its last bits")
        if details:
            return DifferingStep(pair, details)
    return None


def _gradients_differ_in_most_steps(pairs: list[StepPair], tolerance: float) -> bool:
    largest_gaps = [max(pair.later.gradients.values(), default=0) for pair in pairs]
    differing = [gap for gap in largest_gaps if gap > tolerance]
    return 2 * len(differing) > len(pairs)


def _describe_gaps(subject: str, gaps: dict[str, float], tolerance: float) -> list[str]:
    """Returns a line on the tensors whose gap exceeds the tolerance, or no line if none does."""
    names = [name for name, gap in gaps.items() if gap > tolerance]
    if not names:
        return []
    line = f"{subject} {names[0]} differs by {100 * gaps[names[0]]:.3g}%"
    if len(names) > 1:
        line += f", and {len(names) - 1} more differ"
    return [line]


def _describe_samples(pair: StepPair) -> str:
    """Returns a line on how the samples of the two steps differ."""
    unit = pair.first.unit
    units = "batches" if unit == "batch" else "samples"
    if not pair.has_same_indices:
        in_one_run = set(_indices(pair.first)) ^ set(_indices(pair.later))
        if in_one_run:
            return f"the {units} are others: only one run takes {unit} {min(in_one_run):.60}"
        return f"the {units} are others"
    changed = pair.changed_samples
    total = len(pair.first.samples)
    return f"{len(changed)} of {total} {units} have other content, as {changed[0]:.60}"


def _describe_batches(pair: StepPair) -> list[str]:
    """Returns a line on the first part of the first batch that differs, or no line if none does."""
    first_batches = pair.first.batches
    later_batches = pair.later.batches
    for number, (first, later) in enumerate(zip(first_batches, later_batches, strict=False), 1):
        for name in first | later:
            if first.get(name) != later.get(name):
                how = _describe_part(first.get(name), later.get(name))
                return [f"{name} of the step's batch {number} {how}"]
    if len(first_batches) != len(later_batches):
        return [f"the number of batches is {len(first_batches)} against {len(later_batches)}"]
    return []


def _describe_part(first: str | None, later: str | None) -> str:
    """Says how two digests from `digests_by_part` differ."""
    if first is None or later is None:
        return "is there in only one run"
    first_shape = first.rpartition(" ")[0]
    later_shape = later.rpartition(" ")[0]
    if first_shape and later_shape and first_shape != later_shape:
        return f"has the shape {first_shape} against {later_shape}"
    return "has other content"


def _indices(step: StepTrace) -> list[str]:
    return [index for index, _ in step.samples]
