"""Decides whether a later run is the same as the first, and names the likely causes if not.

`layout` is always the trace of the first run, which is on the user's layout.
"""

from dataclasses import dataclass

from trainer_app.config.schema import TrainerConfig
from trainer_app.verify.differences import DifferingStep, Recorded, first_differing_step, pair_steps
from trainer_app.verify.trace import Cause, Trace, generator_names

_TOLERANCES = {"64": 1e-6, "32": 1e-3, "16": 1e-2, "bf16": 4e-2}
_TF32_TOLERANCE = 1e-2  # a GPU convolves in TF32 by default
_CERTAIN_CAUSES = ("dropout", "summed", "token_mean")  # these always change the gradients
_ATTRIBUTES_TO_NAME = 5


@dataclass
class Difference:
    """The step in which two runs first differ, what differs in it, and the likely causes."""

    step: int
    what: list[str]
    causes: list[Cause]


def tolerance(layout: Trace, trainer: TrainerConfig) -> float:
    """Returns the largest gap that rounding explains, in the coarsest number format in use."""
    number_format = layout.precision.partition("-")[0]
    tolerances = [_TOLERANCES.get(number_format, _TOLERANCES["bf16"])]
    if trainer.compress_gradients and layout.world > 1 and not layout.is_sharded:
        tolerances.append(_TOLERANCES["bf16"])
    if layout.on_gpu and layout.precision != "64-true":
        tolerances.append(_TF32_TOLERANCE)
    return max(tolerances)


def is_exact(layout: Trace, trainer: TrainerConfig) -> bool:
    """Returns whether two runs that do the same arithmetic must agree in every bit."""
    return not layout.on_gpu or trainer.deterministic is True


def largest_gaps(layout: Recorded, other: Recorded) -> dict[str, float]:
    """Returns the largest gap of each kind, over the steps that no gradient scaler skipped."""
    gaps: dict[str, list[float]] = {"losses": [], "gradients": [], "updates": []}
    for pair in pair_steps(layout, other):
        if not pair.overflowed:
            gaps["losses"].append(pair.loss_gap)
            gaps["gradients"].extend(pair.later.gradients.values())
            gaps["updates"].extend(pair.later.weights.values())
    return {kind: max(values, default=0) for kind, values in gaps.items()}


def of_repeat(layout: Trace, repeat: Trace, limit: float) -> Difference | None:
    """Returns how a second start on the same layout differs by more than `limit`, if it does."""
    differing = first_differing_step(layout, repeat, limit)
    if differing is None:
        return None
    causes = []
    if max(repeat.initial.values(), default=0) > limit:
        causes.append(Cause("unseeded_start"))
    if not differing.pair.has_same_samples:
        causes.append(Cause("unseeded_data", layout.data))
    if not causes:
        causes.append(Cause("unseeded_step"))
    return Difference(differing.pair.first.step, differing.details, causes)


def of_resume(layout: Trace, resumed: Trace, limit: float) -> Difference | None:
    """Returns how a resumed run differs by more than `limit`, if it does."""
    differing = first_differing_step(layout, resumed, limit)
    if differing is None:
        return None
    if differing.pair.has_same_samples:
        cause = _cause_in_lost_state(layout, resumed)
    else:
        cause = Cause("unseeded_data", layout.data)
    return Difference(differing.pair.first.step, differing.details, [cause])


def of_layouts(
    layout: Trace, reference: Trace, limit: float, syncs_batch_norm: bool
) -> Difference | None:
    """Returns how the run on one process differs by more than `limit`, if it does.

    With `syncs_batch_norm`, BatchNorm sees the whole step, and so is not a cause.
    """
    module_causes = reference.causes
    if syncs_batch_norm:
        module_causes = [cause for cause in module_causes if cause.kind != "batch_norm"]
    differing = first_differing_step(layout, reference, limit)
    if differing is None:
        return _difference_within_rounding(layout, reference, limit, module_causes)

    if differing.pair.has_same_samples:
        if layout.runs_own_iter and not module_causes:  # the experiments do not go through it
            module_causes = [Cause("own_iter", layout.data)]
        causes = _causes_in_training(differing, module_causes)
    elif layout.own_order or reference.own_order:
        causes = [Cause("own_order", layout.data)]
    elif layout.runs_own_iter and differing.pair.has_same_indices:
        causes = [Cause("own_iter", layout.data)]
    elif layout.keeps_microbatches and differing.pair.has_same_indices:
        causes = [Cause("data_by_rank", layout.data)]
    elif differing.pair.has_same_indices:
        causes = [Cause("unseeded_data", layout.data)]
    else:
        causes = [Cause("order", layout.data)]
    return Difference(differing.pair.first.step, differing.details, causes)


def _cause_in_lost_state(layout: Trace, resumed: Trace) -> Cause:
    """Blames the attributes that have another value right after the resume."""
    pair = pair_steps(layout, resumed)[0]
    expected = pair.first.attributes
    lost = [name for name in expected if pair.later.attributes.get(name) != expected[name]]
    if generators := generator_names(lost):
        return Cause("unseeded_step", generators[0])
    return Cause("unsaved_state", ", ".join(lost[:_ATTRIBUTES_TO_NAME]))


def _causes_in_training(differing: DifferingStep, module_causes: list[Cause]) -> list[Cause]:
    """Returns why two layouts differ in a step in which they took the same samples."""
    if not differing.pair.has_same_learning_rates:
        return [Cause("rate"), *module_causes]
    if module_causes:
        return module_causes
    if differing.details[0].startswith("the buffer"):
        return [Cause("moving_buffer", _name_of_largest(differing.pair.later.buffers))]
    return [Cause("unknown")]


def _difference_within_rounding(
    layout: Trace, reference: Trace, limit: float, module_causes: list[Cause]
) -> Difference | None:
    """Returns a difference that half precision hides in its rounding, if there is one.

    The experiments are exact, and show that it is there.
    """
    causes = [cause for cause in module_causes if cause.kind in _CERTAIN_CAUSES]
    if not causes or limit < _TF32_TOLERANCE or layout.micro == reference.micro:
        return None
    step = reference.steps[0]
    if not step.gradients:
        return None
    name = _name_of_largest(step.gradients)
    percent = 100 * step.gradients[name]
    detail = f"the gradient of {name} differs by {percent:.3g}%, which is not rounding alone"
    return Difference(step.step, [detail], causes)


def _name_of_largest(gaps: dict[str, float]) -> str:
    return max(gaps, key=lambda name: gaps[name])
