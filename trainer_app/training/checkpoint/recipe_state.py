"""Saves what a recipe's training data says of itself, and hands it back on a resume.

A recipe imports nothing of the trainer's, so its data set may have these two methods. Each gets
the epoch, and the samples that have been taken in it.

    trainer_app_state(epoch, samples)            returns plain data; a resume refuses a change in
                                                 any of the named values under "facts"
    trainer_app_continue(state, epoch, samples)  gets that data, also in a branch of the run
"""

from typing import Any

from trainer_app.data.sample_steps import IndexedStepSource
from trainer_app.data.steps import Position, StepSource

State = dict[str, Any]


def save(steps: StepSource, position: Position) -> State | None:
    """Returns the data set's state, if it has one."""
    state: State | None = _call("trainer_app_state", steps, position)
    return state


def changes(saved: State | None, steps: StepSource, position: Position) -> dict[str, Any]:
    """Returns the saved and the present value of each fact that differs, by its name."""
    old = (saved or {}).get("facts", {})
    new = (save(steps, position) or {}).get("facts", {})
    return {name: (old[name], new[name]) for name in old if old[name] != new.get(name, old[name])}


def restore(saved: State | None, steps: StepSource, position: Position) -> None:
    """Has the data set go on at this position from where it was when it was saved."""
    if saved is not None:
        _call("trainer_app_continue", steps, position, saved)


def _call(method: str, steps: StepSource, position: Position, *arguments: Any) -> Any:
    if not isinstance(steps, IndexedStepSource) or not hasattr(type(steps.source.dataset), method):
        return None
    samples = steps.samples_in(position.index)
    return getattr(steps.source.dataset, method)(*arguments, position.epoch, samples)
