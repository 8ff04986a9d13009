"""What a command asks of its ranks, and what the ranks report back.

A rank's entry function has the form `main(rank: Rank, task: SomeTask) -> Outcome`. Paths are
those of node 0, unless a field says otherwise.
"""

from dataclasses import dataclass

from trainer_app.plan.lost_nodes import LostNode

# Tasks: from a command to each rank.


@dataclass(frozen=True)
class TrainTask:
    """Train in `folder`, from a checkpoint if one is given."""

    folder: str
    folder_descriptor: int | None = None  # of the locked folder; only rank 0 may use it
    checkpoint: str | None = None
    same_run: bool = False  # the checkpoint is the folder's own; otherwise the run branches off
    trusted: bool = False  # this very job wrote the checkpoint, so it may be unpickled
    init_from: str | None = None
    max_microbatch: int | None = None  # the largest that memory allows, where that is known
    sweep: str | None = None  # the name of the sweep that the run belongs to
    job_id: str | None = None  # names this job across its restarts and requeues
    command: str | None = None  # for provenance.json; None where the folder is thrown away
    lost_nodes: tuple[LostNode, ...] = ()  # that the job goes on without
    planned_ranks: int | None = None  # that the job had before it lost any


@dataclass(frozen=True)
class FindMicrobatchTask:
    """Find the largest microbatch that fits in memory, after `too_large` samples did not."""

    train: TrainTask
    too_large: int


@dataclass(frozen=True)
class EvaluateTask:
    """Score a checkpoint. `folder` is this node's own."""

    folder: str
    checkpoint: str
    trusted: bool = False  # this very job wrote the checkpoint, so it may be unpickled


@dataclass(frozen=True)
class ExportTask:
    """Write a checkpoint's export into `folder`, which is empty."""

    checkpoint: str
    folder: str


@dataclass(frozen=True)
class PredictTask:
    """Write a checkpoint's predictions. Both folders are this node's own."""

    folder: str
    checkpoint: str
    shard_folder: str


# Reports: from rank 0 while it runs, so that they outlast a crash.


@dataclass(frozen=True)
class FitStarted:
    """The model and the data are built, so the batch is known."""

    first_step: int
    microbatch_size: int | None  # None where the loader's batches stay whole
    can_accumulate: bool  # false with manual optimization


@dataclass(frozen=True)
class TrainingBegan:
    """Every check has passed, and the run folder has been written to."""


@dataclass(frozen=True)
class LatestMetrics:
    """The newest value of everything that has been logged."""

    metrics: dict[str, float]


Report = FitStarted | TrainingBegan | LatestMetrics

# Results: in the `Outcome` that a rank ends with.


class Result:
    """The base of all that `Outcome.result` can hold."""


@dataclass(frozen=True)
class TrainResult(Result):
    """Where a run stands after it has finished or stopped."""

    step: int
    samples: int
    metrics: dict[str, float]
    saved: bool = True  # false with trainer.enable_checkpointing=false


@dataclass(frozen=True)
class MicrobatchFound(Result):
    """The largest microbatch that fits. Its size is 0 if not even one sample does."""

    size: int


@dataclass(frozen=True)
class EvaluateResult(Result):
    """The scores of a checkpoint. The fields are also keys of evaluate-SPLIT.json."""

    metrics: dict[str, float]
    samples: int
    global_step: int


@dataclass(frozen=True)
class PredictResult(Result):
    """Predictions are complete. An earlier start had written `already_done` of them."""

    already_done: int


@dataclass(frozen=True)
class ExportResult(Result):
    """The step of the exported checkpoint, and what each written file or folder is for."""

    step: int
    files: dict[str, str]


@dataclass(frozen=True)
class OutOfMemory(Result):
    """Where a rank was when its memory ran out."""

    step: int
    evaluating: bool


# Results of a whole job, which a command gives and no rank does.


@dataclass(frozen=True)
class RunSummary(Result):
    """Where a run stands, however its job ended.

    A metric is None if it was read from result.json, which holds null for what is not finite.
    """

    step: int
    metrics: dict[str, float | None]


@dataclass(frozen=True)
class JobSubmitted(Result):
    """The job is in Slurm's queue, and nobody waits for it."""
