"""Every key, with its kind and the value that it has where a config group leaves it out."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal

from trainer_app.config.kinds import (
    AUTO,
    COUNT,
    DEVICES,
    DURATION,
    FLAG,
    FRACTION,
    LINE,
    MODULE,
    NODE,
    NODES,
    NOT_NEGATIVE,
    NULL,
    POSITIVE,
    PRECISION,
    SCALAR,
    SLURM_TIME,
    SPLITS,
    TEXT,
    WORKERS,
    Kind,
    integer,
    list_of,
    mapping_of,
    one_of,
    satisfying,
)

Auto = Literal["auto"]
COMMANDS = (
    "train",
    "plan",
    "evaluate",
    "predict",
    "verify",
    "doctor",
    "report",
    "import",
    "export",
)
IMPORTS = list_of(MODULE, "a list of modules, such as [my.resolvers]")
_MIXTURE = satisfying(
    "a mixture such as {web: {path: web/, weight: 1}}", lambda value: isinstance(value, dict)
)
_BATCH_LIMIT = FRACTION | integer(0)

# The other arguments of Lightning's Trainer, which +trainer.NAME=VALUE sets.
PASSED_ON = {
    "benchmark": FLAG | NULL,
    "check_val_every_n_epoch": COUNT | NULL,
    "detect_anomaly": FLAG,
    "enable_autolog_hparams": FLAG,
    "enable_checkpointing": FLAG,
    "enable_model_summary": FLAG,
    "fast_dev_run": FLAG | integer(0),
    "gradient_clip_algorithm": one_of("norm", "value") | NULL,
    "inference_mode": FLAG,
    "limit_predict_batches": FRACTION | COUNT | NULL,
    "limit_test_batches": FRACTION | COUNT | NULL,
    "limit_train_batches": FRACTION | COUNT | NULL,
    "limit_val_batches": _BATCH_LIMIT | NULL,
    "min_epochs": integer(0) | NULL,
    "min_steps": integer(0) | NULL,
    "num_sanity_val_steps": integer(-1),
    "overfit_batches": _BATCH_LIMIT,
    "plugins": list_of(NODE, "a list of _target_ nodes"),
    "profiler": one_of("simple", "advanced", "pytorch") | NODE | NULL,
    "reload_dataloaders_every_n_epochs": integer(0),
}
# The arguments of the Trainer that would undo a guarantee, with what to do instead.
TAKEN_OVER = {
    "barebones": "Use trainer.enable_progress_bar=false and a large trainer.log_every_n_steps.",
    "callbacks": "Add one with +callbacks.NAME._target_=my.Callback.",
    "default_root_dir": "Use run_dir.",
    "logger": "Choose logger=csv, wandb or tensorboard, or add +logger.NAME._target_=my.Logger.",
    "model_registry": "Checkpoints go to the run folder.",
    "use_distributed_sampler": "Every loader is already shared out between the ranks.",
}

_UNLIMITED = satisfying("-1", lambda value: value == -1, convert=lambda _: None)
_STRATEGY = Kind(
    "auto, ddp or fsdp: other strategies cannot keep the guarantees",
    one_of("auto", "ddp", "fsdp").read,
)
_SHARD_UNITS = AUTO | list_of(TEXT, "a list of module names, globs or class names")
_COMPILE_MODE = one_of("default", "max-autotune", "max-autotune-no-cudagraphs")
_DOTTED_PATH = Kind("a dotted path", TEXT.read)
_BATCH_SIZE = integer(1, 10**9) | AUTO
_ENVIRONMENT = mapping_of(SCALAR | NULL, "a mapping of names to texts or null")
_SBATCH_OPTIONS = mapping_of(FLAG | LINE, "a mapping of sbatch options to one-line values")
_LOGGER_KINDS = list_of(
    one_of("csv", "wandb", "tensorboard"), "one of csv, wandb, tensorboard, or a list of them"
)
_CALLBACKS = mapping_of(NODE | NULL, "a mapping of names to _target_ nodes")


def key(kind: Kind, default: Any = None) -> Any:
    """Declares a dataclass field as a config key. `parse` reads `default` like a typed value."""
    return field(metadata={"kind": kind, "default": default})


def section(cls: type) -> Any:
    """Declares a dataclass field as a group of keys, which the dataclass `cls` lists."""
    return field(metadata={"section": cls})


@dataclass(frozen=True)
class TrainerConfig:
    """The keys under `trainer`. `extra` holds those of `PASSED_ON` that are set."""

    devices: int | list[int] | Auto | None = key(DEVICES | NULL)
    num_nodes: int | None = key(integer(1, 100_000) | NULL)
    accelerator: str = key(one_of("auto", "cpu", "gpu", "cuda", "mps", "xpu"), "auto")
    strategy: str = key(_STRATEGY, "auto")
    shard_within: str = key(one_of("job", "node"), "job")
    shard_units: list[str] | Auto = key(_SHARD_UNITS, "auto")
    precision: str = key(PRECISION, "32-true")
    accumulate_grad_batches: int | Auto = key(COUNT | AUTO, "auto")
    max_steps: int | None = key(COUNT | NULL | _UNLIMITED)
    max_epochs: int | None = key(integer(-1, -1) | COUNT | NULL)
    max_time: float | None = key(DURATION | NULL)
    gradient_clip_val: float | None = key(NOT_NEGATIVE | NULL)
    val_check_interval: int | float | None = key(FRACTION | COUNT | NULL)
    log_every_n_steps: int = key(COUNT, 10)
    enable_progress_bar: bool = key(FLAG, True)
    sync_batchnorm: bool = key(FLAG, False)
    deterministic: bool | str = key(FLAG | one_of("warn"), False)
    find_unused_parameters: bool = key(FLAG, False)
    check_replicas: bool = key(FLAG, True)
    bucket_cap_mb: float = key(POSITIVE, 25)
    compress_gradients: bool = key(FLAG, False)
    compile: bool | str = key(FLAG | _COMPILE_MODE, False)
    tf32: bool = key(FLAG, False)
    hang_timeout: float | None = key(POSITIVE | NULL, 600)
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def wants_gpu(self) -> bool:
        """Whether the config asks for GPUs, by naming the accelerator or by listing indices."""
        return self.accelerator not in ("auto", "cpu") or isinstance(self.devices, list)

    @property
    def shards(self) -> bool:
        """Whether the config asks for a sharded model. A single rank still holds all of it."""
        return self.strategy == "fsdp"

    @property
    def device_count(self) -> int | None:
        """The number of devices per node, if the config states it."""
        if isinstance(self.devices, list):
            return len(self.devices)
        if isinstance(self.devices, int):
            return self.devices
        return None


@dataclass(frozen=True)
class Fallback:
    """The keys under `data.fallback`: what the data trains with where the user sets nothing."""

    global_batch_size: int | None = key(COUNT | NULL)
    max_steps: int | None = key(COUNT | NULL)
    max_epochs: int | None = key(COUNT | NULL, 10)


@dataclass(frozen=True)
class DataConfig:
    """The keys under `data`."""

    train_dataset: dict[str, Any] | None = key(NODE | NULL)
    val_dataset: dict[str, Any] | None = key(NODES | NULL)
    test_dataset: dict[str, Any] | None = key(NODES | NULL)
    predict_dataset: dict[str, Any] | None = key(NODE | NULL)
    collate_fn: dict[str, Any] | str | None = key(_DOTTED_PATH | NODE | NULL)
    module: dict[str, Any] | None = key(NODE | NULL)
    path: str | dict[str, Any] | None = key(TEXT | _MIXTURE | NULL)
    global_batch_size: int | Auto = key(_BATCH_SIZE, "auto")
    per_device_batch_size: int | Auto = key(_BATCH_SIZE, "auto")
    microbatches_per_step: int | Auto = key(integer(1, 10**6) | AUTO, "auto")
    rebatch: bool | Auto = key(FLAG | AUTO, "auto")
    eval_batch_size: int | Auto = key(COUNT | AUTO, "auto")
    num_workers: dict[str, int | Auto] = key(WORKERS, "auto")
    shuffle: bool = key(FLAG, True)
    drop_last: bool = key(FLAG, False)
    sharded: bool | Auto = key(FLAG | AUTO, "auto")
    fallback: Fallback = section(Fallback)

    @property
    def datasets(self) -> dict[str, dict[str, Any]]:
        """The data set nodes that are set, by split."""
        nodes = {split: getattr(self, f"{split}_dataset") for split in SPLITS}
        return {split: node for split, node in nodes.items() if node}


@dataclass(frozen=True)
class CheckpointConfig:
    """The keys under `checkpoint`."""

    every_n_steps: int | None = key(COUNT | NULL)
    every_n_minutes: float | None = key(POSITIVE | NULL, 15)
    keep: int = key(COUNT, 2)
    monitor: str | None = key(TEXT | NULL)
    mode: str = key(one_of("min", "max"), "min")


@dataclass(frozen=True)
class LauncherConfig:
    """The keys under `launcher`. `time` is in seconds."""

    kind: str = key(one_of("auto", "local", "ssh", "slurm"), "auto")
    node_rank: int | None = key(integer(0) | NULL)
    master_addr: str | None = key(LINE | NULL)
    master_port: int | None = key(integer(1, 65535) | NULL)
    timeout: float = key(POSITIVE, 300)
    interface: str | None = key(LINE | NULL)
    env: dict[str, Any] = key(_ENVIRONMENT, {})
    max_restarts: int = key(integer(0), 0)
    min_nodes: int | None = key(integer(1, 100_000) | NULL)
    grace: float = key(POSITIVE, 120)
    hosts: list[str] = key(list_of(LINE, "a list of ssh destinations"), [])
    partition: str | None = key(LINE | NULL)
    time: int = key(SLURM_TIME, "01:00:00")
    mem: str | None = key(LINE | NULL)
    exclude: list[str] = key(list_of(LINE, "a list of node names"), [])
    account: str | None = key(LINE | NULL)
    constraint: str | None = key(LINE | NULL)
    qos: str | None = key(LINE | NULL)
    gpu_type: str | None = key(LINE | NULL)
    cpus_per_device: int | Auto = key(COUNT | AUTO, "auto")
    setup: list[str] = key(list_of(TEXT, "a list of shell lines"), [])
    sbatch: dict[str, Any] = key(_SBATCH_OPTIONS, {})
    wait: bool = key(FLAG, True)


@dataclass(frozen=True)
class LoggerConfig:
    """The keys under `logger`. `nodes` holds the loggers with a `_target_`, by dotted key."""

    kind: list[str] = key(_LOGGER_KINDS, "csv")
    project: str = key(LINE, "trainer_app")
    entity: str | None = key(LINE | NULL)
    mode: str | None = key(one_of("online", "offline", "disabled") | NULL)
    tags: list[str] = key(list_of(LINE, "a list of tags"), [])
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    """A checked config. `raw` holds it as composed and resolved, with its secrets masked.

    `references` holds the values that followed from other keys, as written and by dotted key.
    """

    command: str = key(one_of(*COMMANDS), "train")
    name: str = key(TEXT, "run")
    seed: int = key(integer(0, 2**64 - 1), 0)
    run_dir: str | None = key(TEXT | NULL)
    config_from: str | None = key(TEXT | NULL)
    ckpt_path: str | None = key(TEXT | NULL)
    init_from: str | None = key(TEXT | NULL)
    trust_checkpoint: bool = key(FLAG, False)
    freeze: list[str] = key(list_of(TEXT, "a list of module names or globs"), [])
    objective: str | None = key(TEXT | NULL)
    split: str = key(one_of("val", "test"), "val")
    test: bool = key(FLAG, False)
    imports: list[str] = key(IMPORTS, [])
    source: str | None = key(TEXT | NULL)
    format: str = key(one_of("text", "json"), "text")
    model: dict[str, Any] = key(NODE)
    callbacks: dict[str, Any] = key(_CALLBACKS, {})
    checkpoint: CheckpointConfig = section(CheckpointConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    data: DataConfig = section(DataConfig)
    launcher: LauncherConfig = section(LauncherConfig)
    logger: LoggerConfig = section(LoggerConfig)
    raw: dict[str, Any] = field(default_factory=dict)
    references: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def length(self) -> tuple[int | None, int | None]:
        """The limits on the run's steps and on its epochs. None stands for no limit."""
        trainer = self.trainer
        if fast_dev_run := trainer.extra.get("fast_dev_run"):
            return int(fast_dev_run), 1
        if trainer.max_steps is None and trainer.max_epochs is None:
            return self.data.fallback.max_steps, self.data.fallback.max_epochs
        if trainer.max_epochs == -1:
            return trainer.max_steps, None
        return trainer.max_steps, trainer.max_epochs


def declared_fields(cls: type) -> list[Field[Any]]:
    """Returns the fields of a schema class that were declared with `key` or `section`."""
    return [declared for declared in fields(cls) if declared.metadata]


def kinds_by_key(cls: type = Config, prefix: str = "") -> Iterator[tuple[str, Kind]]:
    """Yields every dotted key of the schema, with its kind."""
    for declared in declared_fields(cls):
        name = prefix + declared.name
        if "section" in declared.metadata:
            yield from kinds_by_key(declared.metadata["section"], f"{name}.")
        else:
            yield name, declared.metadata["kind"]
