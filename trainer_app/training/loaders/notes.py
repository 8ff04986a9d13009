"""Says in the plan what was kept of the user's training loader, and what was replaced."""

from trainer_app.data.own_iter import has_own_iter
from trainer_app.data.passes import EvaluationPass
from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.data.source import OwnIter
from trainer_app.data.steps import StepSource
from trainer_app.data.whole.indexed_steps import IndexedWholeSteps
from trainer_app.data.whole.iterated_steps import IteratedWholeSteps
from trainer_app.data.whole.passes import IteratedWholePass


def describe(steps: StepSource) -> str:
    """Returns the text of the plan's row on the loader."""
    if isinstance(steps, IndexedWholeSteps):
        return _describe_indexed_batches(steps)
    if isinstance(steps, IteratedWholeSteps):
        return _describe_iterated_batches(steps)
    assert isinstance(steps, SampleStepSource)
    return _describe_rebatched(steps)


def limits(steps: StepSource) -> list[str]:
    """Returns the ways in which the loader does not work as its author would expect."""
    found = _limits_of_own_iter(steps)
    if steps.why_state_is_unused:
        found.append(
            f"a resume reads {steps.key} again up to its step, since {steps.why_state_is_unused}"
        )
    return found


def _limits_of_own_iter(steps: StepSource) -> list[str]:
    if isinstance(steps, IteratedWholeSteps) and not steps.iterated.can_be_tried:
        return [
            f"{steps.key} holds an open iterator or a thread, whose draws cannot be seeded: "
            "a resume may get other batches"
        ]
    if not isinstance(steps, SampleStepSource) or not has_own_iter(steps.source.loader):
        return []
    source = steps.source
    method = f"{type(source.loader).__name__}.__iter__"
    if source.is_legacy:
        return [f"{method} is not run, since this run was begun without it"]
    if not source.runs_own_iter:
        return [
            f"{method} is not run, since it does not yield one batch for each of "
            "super().__iter__(): set data.rebatch=false to run it"
        ]
    if source.own_iter is OwnIter.PER_MICROBATCH:
        return [f"{method} reads in a thread, so it is called anew for each microbatch"]
    if source.is_stream:
        return [f"{method} is called anew for each step, on that step's microbatches"]
    if steps.batch.world > 1:
        return [
            f"{method} sees only its rank's microbatches: "
            "if it carries anything from one to the next, set data.rebatch=false"
        ]
    return []


def evaluation_limits(passes: list[EvaluationPass]) -> list[str]:
    """Returns the same for the loaders of an evaluation."""
    indexed = [each for each in passes if not isinstance(each, IteratedWholePass)]
    if any(getattr(each.users_loader, "drop_last", False) for each in indexed):
        return ["an evaluation loader has drop_last, but its last samples are scored too"]
    return []


def _describe_rebatched(steps: SampleStepSource) -> str:
    source = steps.source
    kept = ["its data set", "collate function"]
    replaced = [f"batch_size {source.batch_size} → {steps.batch.micro}"]
    replaced += _replaced_settings(source.loader.num_workers, steps)
    sampler_class = type(source.sampler).__name__
    if source.sampler is not None and source.batched:
        kept.append(f"the order of its {sampler_class}, but not its batches")
    elif source.sampler is not None:
        kept.append(f"the order of its {sampler_class}")
    elif source.shuffle:
        replaced.append("shuffling, by a seeded order")
    else:
        replaced.append("the sampler, by the same order")
    if source.drop_last:
        kept.append("drop_last")
    if steps.reader:
        kept.append("its state_dict() for a resume")
    if source.runs_own_iter:
        kept.append("its class's __iter__")
    return f"{source.key} keeps {', '.join(kept)}\nreplaced: {', '.join(replaced)}"


def _describe_indexed_batches(steps: IndexedWholeSteps) -> str:
    workers = sum(source.loader.num_workers for source in steps.sources)
    replaced = _replaced_settings(workers, steps)
    if any(source.shuffle for source in steps.sources):
        replaced.append("shuffling, by a seeded order")
    return (
        f"{_keeps_batches(steps)}, and each rank loads only its own\n"
        f"replaced: {', '.join(replaced)}"
    )


def _describe_iterated_batches(steps: IteratedWholeSteps) -> str:
    reading = "It cannot be indexed"
    if steps.iterated.is_sharded:
        reading += ", and gives each rank other batches"
    elif steps.batch.world > 1:
        reading += ", so every rank reads all batches and keeps its own"
    resuming = "A resume reads the epoch again up to its step"
    if steps.reader:
        resuming = "A resume goes on from its state_dict()"
    return f"{_keeps_batches(steps)}\n{reading}. {resuming}"


def _keeps_batches(steps: IndexedWholeSteps | IteratedWholeSteps) -> str:
    loaders = steps.loaders
    if loaders.is_single:
        return f"{steps.key} keeps its batches whole"
    return f"{steps.key} keeps the batches of its loaders whole, combined by {loaders.mode}"


def _replaced_settings(own_workers: int, steps: StepSource) -> list[str]:
    workers = f"num_workers {own_workers} → {steps.settings.workers}"
    return [workers, "pin_memory", "persistent_workers"]
