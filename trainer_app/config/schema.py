"""Every key, with its kind and the value it has where a config group leaves it out."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainer_app.config import kinds as k
from trainer_app.config.kinds import AUTO, COUNT, FLAG, LINE, NODE, NODES, NULL, POSITIVE, TEXT

Auto = Literal["auto"]
COMMANDS = ("train", "plan", "evaluate", "predict", "verify", "doctor", "report")
_LIMIT = k.FRACTION | k.whole(0)

# The other arguments of Lightning's Trainer, which +trainer.NAME=VALUE sets.
PASSED_ON = {
    "benchmark": FLAG | NULL,
    "check_val_every_n_epoch": COUNT | NULL,
    "detect_anomaly": FLAG,
    "enable_autolog_hparams": FLAG,
    "enable_checkpointing": FLAG,
    "enable_model_summary": FLAG,
    "fast_dev_run": FLAG | k.whole(0),
    "gradient_clip_algorithm": k.word("norm", "value") | NULL,
    "inference_mode": FLAG,
    "limit_predict_batches": k.FRACTION | COUNT | NULL,
    "limit_test_batches": k.FRACTION | COUNT | NULL,
    "limit_train_batches": k.FRACTION | COUNT | NULL,
    "limit_val_batches": _LIMIT | NULL,
    "min_epochs": k.whole(0) | NULL,
    "min_steps": k.whole(0) | NULL,
    "num_sanity_val_steps": k.whole(-1),
    "overfit_batches": _LIMIT,
    "plugins": k.listing(NODE, "a list of _target_ nodes"),
    "profiler": k.word("simple", "advanced", "pytorch") | NODE | NULL,
    "reload_dataloaders_every_n_epochs": k.whole(0),
}
# Those that would undo a guarantee, with what to do instead.
TAKEN_OVER = {
    "barebones": "Use trainer.enable_progress_bar=false and a large trainer.log_every_n_steps.",
    "callbacks": "Add one with +callbacks.NAME._target_=my.Callback.",
    "default_root_dir": "Use run_dir.",
    "logger": "Choose one with logger=csv, wandb or tensorboard.",
    "model_registry": "Checkpoints go to the run folder.",
    "use_distributed_sampler": "Every loader is already shared out between the ranks.",
}
_UNLIMITED = k.where("-1", lambda value: value == -1, lambda _: None)


def key(kind: k.Kind, default: Any = None) -> Any:
    return field(metadata={"kind": kind, "default": default})


def section(cls: type) -> Any:
    return field(metadata={"section": cls})


@dataclass(frozen=True)
class TrainerConfig:
    devices: int | list[int] | Auto | None = key(k.DEVICES | NULL)
    num_nodes: int | None = key(k.whole(1, 100_000) | NULL)
    accelerator: str = key(k.word("auto", "cpu", "gpu", "cuda"), "auto")
    strategy: str = key(
        k.Kind(
            "auto or ddp: other strategies cannot keep the guarantees", k.word("auto", "ddp").read
        ),
        "auto",
    )
    precision: str = key(k.PRECISION, "32-true")
    accumulate_grad_batches: int | Auto = key(COUNT | AUTO, "auto")
    max_steps: int | None = key(COUNT | NULL | _UNLIMITED)
    max_epochs: int | None = key(k.whole(-1, -1) | COUNT | NULL)
    max_time: float | None = key(k.DURATION | NULL)
    gradient_clip_val: float | None = key(k.NOT_NEGATIVE | NULL)
    val_check_interval: int | float | None = key(k.FRACTION | COUNT | NULL)
    log_every_n_steps: int = key(COUNT, 10)
    enable_progress_bar: bool = key(FLAG, True)
    sync_batchnorm: bool = key(FLAG, False)
    deterministic: bool | str = key(FLAG | k.word("warn"), False)
    find_unused_parameters: bool = key(FLAG, False)
    check_replicas: bool = key(FLAG, True)
    bucket_cap_mb: float = key(POSITIVE, 25)
    compress_gradients: bool = key(FLAG, False)
    compile: bool | str = key(
        FLAG | k.word("default", "max-autotune", "max-autotune-no-cudagraphs"), False
    )
    tf32: bool = key(FLAG, False)
    hang_timeout: float | None = key(POSITIVE | NULL, 600)
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def wants_gpu(self) -> bool:
        return self.accelerator in ("gpu", "cuda") or isinstance(self.devices, list)

    @property
    def device_count(self) -> int | None:
        """Devices per node, if the config states them."""
        if isinstance(self.devices, list):
            return len(self.devices)
        return self.devices if isinstance(self.devices, int) else None


@dataclass(frozen=True)
class Fallback:
    global_batch_size: int | None = key(COUNT | NULL)
    max_steps: int | None = key(COUNT | NULL)
    max_epochs: int | None = key(COUNT | NULL, 10)


@dataclass(frozen=True)
class DataConfig:
    train_dataset: dict[str, Any] | None = key(NODE | NULL)
    val_dataset: dict[str, Any] | None = key(NODES | NULL)
    test_dataset: dict[str, Any] | None = key(NODES | NULL)
    predict_dataset: dict[str, Any] | None = key(NODE | NULL)
    collate_fn: dict[str, Any] | str | None = key(k.Kind("a dotted path", TEXT.read) | NODE | NULL)
    module: dict[str, Any] | None = key(NODE | NULL)
    path: str | None = key(TEXT | NULL)
    global_batch_size: int | Auto = key(k.whole(1, 10**9) | AUTO, "auto")
    per_device_batch_size: int | Auto = key(k.whole(1, 10**9) | AUTO, "auto")
    eval_batch_size: int | Auto = key(COUNT | AUTO, "auto")
    num_workers: dict[str, int | Auto] = key(k.WORKERS, "auto")
    shuffle: bool = key(FLAG, True)
    drop_last: bool = key(FLAG, False)
    sharded: bool | Auto = key(FLAG | AUTO, "auto")
    fallback: Fallback = section(Fallback)

    @property
    def datasets(self) -> dict[str, dict[str, Any]]:
        """The data set nodes that are set, by split."""
        return {split: node for split in k.SPLITS if (node := getattr(self, f"{split}_dataset"))}


@dataclass(frozen=True)
class CheckpointConfig:
    every_n_steps: int | None = key(COUNT | NULL)
    every_n_minutes: float | None = key(POSITIVE | NULL, 15)
    keep: int = key(COUNT, 2)
    monitor: str | None = key(TEXT | NULL)
    mode: str = key(k.word("min", "max"), "min")


_SCALAR = k.where(
    "a text", lambda value: type(value) in (str, int, float, bool) and "\0" not in str(value)
)


@dataclass(frozen=True)
class LauncherConfig:
    kind: str = key(k.word("auto", "local", "ssh", "slurm"), "auto")
    node_rank: int | None = key(k.whole(0) | NULL)
    master_addr: str | None = key(LINE | NULL)
    master_port: int | None = key(k.whole(1, 65535) | NULL)
    timeout: float = key(POSITIVE, 300)
    interface: str | None = key(LINE | NULL)
    env: dict[str, Any] = key(k.mapping(_SCALAR | NULL, "a mapping of names to texts or null"), {})
    max_restarts: int = key(k.whole(0), 0)
    grace: float = key(POSITIVE, 120)
    hosts: list[str] = key(k.listing(LINE, "a list of ssh destinations"), [])
    partition: str | None = key(LINE | NULL)
    time: int = key(k.SLURM_TIME, "01:00:00")
    mem: str | None = key(LINE | NULL)
    exclude: list[str] = key(k.listing(LINE, "a list of node names"), [])
    account: str | None = key(LINE | NULL)
    constraint: str | None = key(LINE | NULL)
    qos: str | None = key(LINE | NULL)
    gpu_type: str | None = key(LINE | NULL)
    cpus_per_device: int | Auto = key(COUNT | AUTO, "auto")
    setup: list[str] = key(k.listing(TEXT, "a list of shell lines"), [])
    sbatch: dict[str, Any] = key(
        k.mapping(FLAG | LINE, "a mapping of sbatch options to one-line values"), {}
    )
    wait: bool = key(FLAG, True)


@dataclass(frozen=True)
class LoggerConfig:
    kind: str = key(k.word("csv", "wandb", "tensorboard"), "csv")
    project: str = key(LINE, "trainer_app")
    entity: str | None = key(LINE | NULL)
    mode: str | None = key(k.word("online", "offline", "disabled") | NULL)
    tags: list[str] = key(k.listing(LINE, "a list of tags"), [])


@dataclass(frozen=True)
class Config:
    command: str = key(k.word(*COMMANDS), "train")
    name: str = key(TEXT, "run")
    seed: int = key(k.whole(0, 2**64 - 1), 0)
    run_dir: str | None = key(TEXT | NULL)
    ckpt_path: str | None = key(TEXT | NULL)
    init_from: str | None = key(TEXT | NULL)
    trust_checkpoint: bool = key(FLAG, False)
    freeze: list[str] = key(k.listing(TEXT, "a list of module names or globs"), [])
    objective: str | None = key(TEXT | NULL)
    split: str = key(k.word("val", "test"), "val")
    format: str = key(k.word("text", "json"), "text")
    model: dict[str, Any] = key(NODE)
    callbacks: dict[str, Any] = key(
        k.mapping(NODE | NULL, "a mapping of names to _target_ nodes"), {}
    )
    checkpoint: CheckpointConfig = section(CheckpointConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    data: DataConfig = section(DataConfig)
    launcher: LauncherConfig = section(LauncherConfig)
    logger: LoggerConfig = section(LoggerConfig)
    raw: dict[str, Any] = field(
        default_factory=dict
    )  # as composed and resolved, with secrets masked

    @property
    def length(self) -> tuple[int | None, int | None]:
        """The most steps and the most epochs. None is no limit."""
        trainer = self.trainer
        if trial := trainer.extra.get("fast_dev_run"):
            return int(trial), 1
        if trainer.max_steps is None and trainer.max_epochs is None:
            return self.data.fallback.max_steps, self.data.fallback.max_epochs
        return trainer.max_steps, None if trainer.max_epochs == -1 else trainer.max_epochs
