"""What a checkpoint holds beyond Lightning's own entries, under the key `trainer_app`.

These names are the stored format. Add fields with a default, and never rename one.
"""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

from trainer_app.data.steps import Position
from trainer_app.runs.folder import FORMAT_VERSION

KEY = "trainer_app"
UNKNOWN_STEP = -1


class Overwritten(TypedDict, total=False):
    """The live state wherever a save hook has put something else into the checkpoint."""

    entries: dict[str, Any]  # Lightning's entries other than the weights, such as optimizer_states
    weights: dict[str, Any]
    dropped: list[str]  # untrained weights that a hook has left out, and the module will make again
    foreign: list[str]  # weights that a hook has added


class RankEntry(TypedDict, total=False):
    """The part of the live state that may differ between ranks."""

    logs: dict[str, Any]
    metric_states: dict[str, Any]  # only until it moves to RunState.metric_states
    optimizer_states: dict[str, Any]  # of the parameters that DDP ignores
    attributes: dict[str, Any]  # those that differ from rank 0's
    unchanged: list[str]  # attributes that have changed on rank 0, but not here
    inner_optimizers: dict[str, Any]  # only where it differs from rank 0's
    gradients: dict[str, Any]  # likewise
    summands: dict[str, Any]  # this rank's shares of the attributes that are sums over shards


class LiveEntry(TypedDict, total=False):
    """The state that Lightning does not save. See the package `live`."""

    attributes: dict[str, Any]  # rank 0's attributes that have changed since the run began
    by_rank: list[RankEntry]
    config: dict[str, Any]  # the `callbacks` and `data` that the attributes belong to
    epoch_starts: dict[int, dict[str, Any]]  # what it takes to run an epoch's start hooks again
    folder: list[str]  # the run folder: absolute, and as it was given
    gradients: dict[str, Any]  # that a module with manual optimization is still accumulating
    groups: list[Any]  # the names of the parameters in each optimizer's groups
    inner_optimizers: dict[str, Any]  # the states of optimizers that Lightning does not know of
    made_in: dict[str, int]  # the epoch whose start hooks made an object
    moments: dict[str, Any]  # when the loaders were built
    overwritten: Overwritten
    should_stop: bool
    trained: list[str]  # the parameters that are known to have changed in the run


@dataclass
class RunState:
    """Our entry of a checkpoint. The fields with a default are missing in the first release's."""

    position: Position
    ended: bool  # the run had taken its last step; its end hooks may not have run
    length: list[int | None]  # the run's most steps and most epochs
    model: dict[str, Any]  # the model's config
    global_batch_size: int | None  # None where the loader's batches stay whole
    per_device_batch_size: int | None
    samples_per_epoch: int | None  # or batches, where they stay whole
    logs: dict[str, Any]  # the logged values of all ranks, merged
    metric_states: list[dict[str, Any]]  # of the torchmetrics, by rank
    modes: dict[str, list[str]]  # which modules are in eval mode, and which parameters are frozen
    best: list[Any]  # checkpoint.monitor, checkpoint.mode, and the best score so far
    best_step: int | None = UNKNOWN_STEP  # None if there is no best score yet
    counted: bool = True  # LossScaler.expects_counts
    dataset_length: int | None = None
    unwritten: dict[int, dict[str, float]] = field(default_factory=dict)  # rows of metrics.csv
    validated: int = UNKNOWN_STEP  # the step whose weights were last validated
    live: LiveEntry = field(default_factory=LiveEntry)
    first_global_batch_size: int | None = None  # with the loader that the run began with
    fixed_microbatches: int | None = None  # data.microbatches_per_step, if it is a number
    whole_batches: int | None = None  # in a step, where the loader's batches stay whole
    legacy_loaders: bool = True  # see data.source.Source.is_legacy
    gradient_order: list[str] | None = None  # see parallel.gradient_order
    stream_places: dict[str, Any] | None = None  # of an iterable with a state; see that module
    recipe_state: dict[str, Any] | None = None  # of a recipe's data set; likewise

    def to_entry(self) -> dict[str, Any]:
        """Returns the state as plain data. Its large parts are not copied."""
        return vars(self) | {"format_version": FORMAT_VERSION, "position": asdict(self.position)}

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "RunState | None":
        """Returns the checkpoint's state, or None for one of stock Lightning."""
        entry = checkpoint.get(KEY)
        if not entry:
            return None
        known = {each.name: entry[each.name] for each in fields(cls) if each.name in entry}
        known["position"] = Position(**entry["position"])
        return cls(**known)
