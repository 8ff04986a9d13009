"""Asks a recipe's model and training data what they have to say in the plan.

A recipe imports nothing of the trainer's, so it speaks through a method of this name:
`trainer_app_notes(samples)`. It gets the samples at the run's end, or None if those are not known.
It returns labels with their texts. A text with the label "warning" is shown as a warning.
"""

from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.data.steps import Position
from trainer_app.training.assembly import Training

_METHOD = "trainer_app_notes"
_WARNING = "warning"


def collect(training: Training) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the rows for the plan, and the warnings that follow it."""
    steps = training.loaders.steps()
    speakers: list[object] = [training.session.project.module]
    samples = None
    if isinstance(steps, SampleStepSource):
        speakers.append(steps.source.dataset)
        samples = _samples_at_end(steps, training.position, training.total_steps())

    notes = []
    for speaker in speakers:
        if hasattr(type(speaker), _METHOD):
            notes += getattr(speaker, _METHOD)(samples)
    rows = [(label, text) for label, text in notes if label != _WARNING]
    warnings = [text for label, text in notes if label == _WARNING]
    return rows, warnings


def _samples_at_end(
    steps: SampleStepSource, position: Position, total_steps: int | None
) -> int | None:
    """Counts by epochs, since the steps before a branch may have had another size."""
    if not (total_steps and steps.steps_per_epoch and steps.length):
        return None
    from_epochs_start = position.index + total_steps - position.step
    epochs, further_steps = divmod(from_epochs_start, steps.steps_per_epoch)
    in_epoch = min(steps.length, steps.samples_in(steps.steps_per_epoch))
    return (position.epoch + epochs) * in_epoch + steps.samples_in(further_steps)
