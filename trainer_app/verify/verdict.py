"""From the runs' traces to what differs first, and why."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainer_app.config.schema import TrainerConfig
from trainer_app.verify.trace import RANDOM, Cause, StepTrace, Trace

_TOLERANCES = {"64": 1e-6, "32": 1e-3, "16": 1e-2, "bf16": 4e-2}
_TF32 = 1e-2  # in which a GPU convolves by default
_OUTLIER = 10  # times the tolerance, in a single step: rounding can put one activation on the other side of a ReLU


@dataclass
class Difference:
    step: int
    what: list[str]
    causes: list[Cause]


def tolerance(layout: Trace, trainer: TrainerConfig) -> float:
    own = _TOLERANCES.get(layout.precision.partition("-")[0], _TOLERANCES["bf16"])
    compressed = trainer.compress_gradients and layout.world > 1
    return max(
        own,
        _TOLERANCES["bf16"] * compressed,
        _TF32 * (layout.on_gpu and layout.precision != "64-true"),
    )


def _pairs(layout: Trace, other: Trace) -> list[tuple[StepTrace, StepTrace]]:
    steps = {step.step: step for step in layout.steps}
    return [(steps[step.step], step) for step in other.steps if step.step in steps]


def _loss_gap(ours: StepTrace, theirs: StepTrace) -> float:
    gap = abs(ours.loss - theirs.loss)
    return gap / max(ours.loss_size, theirs.loss_size) if 0 < gap < math.inf else 0.0


def largest_gaps(layout: Trace, other: Trace) -> dict[str, float]:
    """Over the steps that a loss scaler did not skip."""
    pairs = [
        (ours, theirs)
        for ours, theirs in _pairs(layout, other)
        if not (ours.overflowed or theirs.overflowed)
    ]
    return {
        "losses": max((_loss_gap(*pair) for pair in pairs), default=0),
        "gradients": max((gap for _, step in pairs for gap in step.gradients.values()), default=0),
        "updates": max((gap for _, step in pairs for gap in step.weights.values()), default=0),
    }


def _tensors(words: str, gaps: dict[str, float], limit: float) -> Iterator[str]:
    if names := [name for name, gap in gaps.items() if gap > limit]:
        more = f", and {len(names) - 1} more differ" if len(names) > 1 else ""
        yield f"{words} {names[0]} differs by {100 * gaps[names[0]]:.3g}%{more}"


def _samples(ours: StepTrace, theirs: StepTrace) -> tuple[str, str] | None:
    """The kind of difference, and its description."""
    own, other = ([index for index, _ in step.samples] for step in (ours, theirs))
    if own != other:
        odd = sorted(set(own) ^ set(other))
        return "order", "the samples are others" + (
            f": only one run takes sample {odd[0]}" if odd else ""
        )
    changed = [a[0] for a, b in zip(ours.samples, theirs.samples, strict=True) if a != b]
    return (
        ("content", f"{len(changed)} of {len(own)} samples have other content, as {changed[0]}")
        if changed
        else None
    )


def _first(
    layout: Trace, other: Trace, limit: float
) -> tuple[StepTrace, StepTrace, list[str]] | None:
    """The first step that differs by more than `limit`. A limit of 0 asks for the same bits."""
    pairs, skipped = _pairs(layout, other), False
    beyond = [step for _, step in pairs if max(step.gradients.values(), default=0) > limit]
    outlier = min(limit * _OUTLIER, 0.25)
    for ours, theirs in pairs:
        what = [samples[1]] if (samples := _samples(ours, theirs)) else []
        if theirs is other.steps[0]:
            what += _tensors("the initial", other.initial, limit)
        if _loss_gap(ours, theirs) > limit:
            what.append(f"the loss is {ours.loss:.8g} against {theirs.loss:.8g}")
        if not (ours.overflowed or theirs.overflowed):
            what += _tensors(
                "the gradient of",
                theirs.gradients,
                limit if 2 * len(beyond) > len(pairs) else outlier,
            )
        skipped |= (
            ours.overflowed != theirs.overflowed
        )  # from here on, the optimizers have taken other steps
        if not (what or skipped):
            what += _tensors("the update of", theirs.weights, outlier)
            what += _tensors("the buffer", theirs.buffers, outlier)
        if not (what or limit) and theirs.unequal:
            what.append(f"{theirs.unequal[0]} differs in its last bits")
        if what:
            return ours, theirs, what
    return None


def _of_the_data(
    layout: Trace, ours: StepTrace, theirs: StepTrace, reference: Trace | None = None
) -> list[Cause]:
    if not (samples := _samples(ours, theirs)):
        return []
    if reference is None:
        return [Cause("unseeded_data", layout.data)]
    if layout.own_order or reference.own_order:
        return [Cause("own_order", layout.data)]
    return [Cause("order" if samples[0] == "order" else "unseeded_data", layout.data)]


def of_repeat(layout: Trace, again: Trace, limit: float) -> Difference | None:
    """The same layout, started a second time."""
    if not (found := _first(layout, again, limit)):
        return None
    ours, theirs, what = found
    causes = [Cause("unseeded_start")] if max(again.initial.values(), default=0) > limit else []
    return Difference(
        ours.step, what, causes + _of_the_data(layout, ours, theirs) or [Cause("unseeded_step")]
    )


def of_resume(layout: Trace, resumed: Trace, limit: float) -> Difference | None:
    if not (found := _first(layout, resumed, limit)):
        return None
    ours, theirs, what = found
    before, after = (step.attributes for step in _pairs(layout, resumed)[0])
    lost = [name for name in before if before[name] != after.get(name)]
    generators = [name.removesuffix(RANDOM) for name in lost if name.endswith(RANDOM)]
    own = (
        Cause("unseeded_step", generators[0])
        if generators
        else Cause("unsaved_state", ", ".join(lost[:5]))
    )
    return Difference(ours.step, what, _of_the_data(layout, ours, theirs) or [own])


def of_layouts(layout: Trace, reference: Trace, limit: float, synced: bool) -> Difference | None:
    """`synced` says that BatchNorm sees the whole step."""
    causes = [cause for cause in reference.causes if not (synced and cause.kind == "batch_norm")]
    if found := _first(layout, reference, limit):
        ours, theirs, what = found
        if not all(
            math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours.rates, theirs.rates, strict=False)
        ):
            causes.insert(0, Cause("rate"))
        if not causes and what[0].startswith("the buffer"):
            causes.append(
                Cause("moving_buffer", max(theirs.buffers, key=theirs.buffers.__getitem__))
            )
        return Difference(
            ours.step,
            what,
            _of_the_data(layout, ours, theirs, reference) or causes or [Cause("unknown")],
        )
    # Half precision can hide these in its rounding. The experiments are exact, and show that they are there.
    certain = [cause for cause in causes if cause.kind in ("dropout", "summed", "token_mean")]
    if (
        certain
        and limit >= _TF32
        and layout.micro != reference.micro
        and (gaps := reference.steps[0].gradients)
    ):
        name = max(gaps, key=gaps.__getitem__)
        what = [
            f"the gradient of {name} differs by {100 * gaps[name]:.3g}%, which is not rounding alone"
        ]
        return Difference(reference.steps[0].step, what, certain)
    return None
