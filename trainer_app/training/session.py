"""One rank's model, data and Trainer, as every command needs them."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.utilities import disable_possible_user_warnings, rank_zero_only
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.compat import lightning_names as names
from trainer_app.data import seeds
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training import instantiate as build
from trainer_app.training import private
from trainer_app.training.loaders import Loaders
from trainer_app.training.logs import Logs
from trainer_app.training.scoring import Scoring
from trainer_app.training.strategy import StepStrategy

# We apply these ourselves, in steps.
_OURS = ("fast_dev_run", "overfit_batches", "enable_checkpointing", "plugins", "profiler")
_EACH_STEP = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
_NOTHING = nullcontext()
_NOISE = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"You (passed in a `val_dataloader`|have overridden .* but have passed in a `LightningDataModule`)",
    r"Attribute .* is an instance of `nn.Module`",
    r"Be aware that when using `ckpt_path`, callbacks",
    r"GPU available but not used",
    r"Detected call of `lr_scheduler.step\(\)` before",
    r"The ``compute`` method of metric .* was called before",
)


class _NoProfiler(PassThroughProfiler):
    """Lightning's own opens a generator around each of a step's 50 hook calls."""

    def profile(self, action_name: str) -> Any:
        return _NOTHING


class Session:
    def __init__(self, rank: Rank, split: str) -> None:
        """`split` is the one that will be scored or predicted."""
        self.rank, self.config = rank, rank.config
        rank_zero_only.rank = rank.place.rank  # type: ignore[attr-defined]
        names.unify()
        _quieten()
        self.group = Group(rank.place)
        private.on_compile(lambda: rank.mark(Phase(rank.heartbeat.phase), slow=True))
        if self.config.trainer.tf32 and self.group.device.torch_device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        self.datamodule = build.datamodule(self.config)
        self.module = build.model(self.config)
        self.callbacks = build.callbacks(self.config)
        seeds.seed_all(self.config.seed, self.group.device.torch_device)
        self.logs = Logs(self.group)
        self.strategy = StepStrategy(rank, self.group, self.logs)
        self.loaders = Loaders(rank, self.group, self.datamodule or self.module)
        self.scoring = Scoring(self.strategy, self.loaders, split)
        for owner in self.datamodule, self.module:
            if owner is not None and is_overridden("prepare_data", owner):
                self._isolate_preparing(owner)

    def _isolate_preparing(self, owner: Any) -> None:
        """It runs on one rank per node, which must not fall out of step at random; and a download may take hours."""
        theirs = owner.prepare_data

        def prepare_data() -> None:
            self.rank.heartbeat.mark(Phase.STARTING, None)
            with seeds.preserved():
                theirs()
            self.rank.mark(Phase.STARTING, slow=True)

        owner.prepare_data = prepare_data

    def users_callbacks(self) -> list[pl.Callback]:
        """Those of the config, and once there is a Trainer, those of `configure_callbacks`."""
        every = self.logs.trainer.callbacks if hasattr(self.logs, "trainer") else self.callbacks  # type: ignore[attr-defined]
        return [each for each in every if not type(each).__module__.startswith("trainer_app.")]

    def hooked(self, hook: str, but: tuple[type, ...] = ()) -> bool:
        """Whether the module, or one of the user's callbacks, has that hook."""
        callbacks = [
            each
            for each in self.users_callbacks()
            if hasattr(pl.Callback, hook) and not isinstance(each, but)
        ]
        return is_overridden(hook, self.module) or any(
            is_overridden(hook, each, pl.Callback) for each in callbacks
        )

    def require(self, *methods: str) -> None:
        """Any one of them."""
        if not any(is_overridden(method, self.module) for method in methods):
            raise Refused(
                f"model._target_={self.config.model['_target_']} has no {methods[0]}().\nAdd one."
            )

    def trainer(
        self, folder: Path, first: Sequence[pl.Callback], loggers: Sequence[Logger] = ()
    ) -> pl.Trainer:
        """`first` are the callbacks that run before the user's."""
        config, device = self.config.trainer, self.group.device.torch_device
        extra, (steps, epochs) = config.extra, self.config.length
        plugins = [build.instantiate(node, "trainer.plugins") for node in extra.get("plugins", [])]
        if (
            config.precision == "16-mixed" and device.type == "cpu"
        ):  # Lightning would use bf16 instead
            plugins.append(MixedPrecision("16-mixed", "cpu"))
        if config.sync_batchnorm and device.type == "cpu" and self.group.world_size > 1:
            self.rank.warn(
                "trainer.sync_batchnorm works on GPUs only. Here, BatchNorm sees one microbatch."
            )
        profiler = extra.get("profiler") or _NoProfiler()
        arguments: dict[str, Any] = {
            "num_sanity_val_steps": 0,
            "inference_mode": False,  # as in fit, and as Lightning has it anyway without GPUs
            "enable_model_summary": False,
            "enable_autolog_hparams": False,
            "check_val_every_n_epoch": None if isinstance(config.val_check_interval, int) else 1,
            **{
                name: value
                for name, value in extra.items()
                if name not in _OURS and not name.startswith("limit_")
            },
        }
        if arguments["check_val_every_n_epoch"] is not None or isinstance(
            config.val_check_interval, int
        ):
            arguments["val_check_interval"] = config.val_check_interval
        callbacks = [self.scoring, *first, *self.callbacks]
        for ours in self.scoring, *first:
            _drop_idle_hooks(ours)
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=self.rank.place.devices if device.type == "cpu" else [device.index],
            num_nodes=self.rank.place.nodes,
            strategy=self.strategy,
            precision=None if any(isinstance(p, Precision) for p in plugins) else config.precision,  # type: ignore[arg-type]
            plugins=plugins,
            profiler=build.instantiate(profiler, "trainer.profiler")
            if isinstance(profiler, dict)
            else profiler,
            logger=list(loggers),
            callbacks=callbacks,
            max_steps=steps or -1,
            max_epochs=epochs or -1,
            limit_val_batches=0
            if extra.get("limit_val_batches") == 0 and self.config.command != "evaluate"
            else None,
            log_every_n_steps=config.log_every_n_steps,
            gradient_clip_val=config.gradient_clip_val,
            sync_batchnorm=config.sync_batchnorm
            and device.type == "cuda"
            and self.group.world_size > 1,
            deterministic=config.deterministic or None,  # type: ignore[arg-type]
            enable_checkpointing=any(
                isinstance(each, pl.callbacks.Checkpoint) for each in callbacks
            ),
            enable_progress_bar=any(
                isinstance(each, pl.callbacks.ProgressBar) for each in callbacks
            ),
            use_distributed_sampler=False,
            default_root_dir=folder,
            **arguments,
        )
        private.leave_signals_alone(trainer)
        self.logs.install(trainer)
        return trainer


def _drop_idle_hooks(callback: pl.Callback) -> None:
    """Lightning passes over a hook that is None."""
    for hook in _EACH_STEP:
        if not is_overridden(hook, callback, pl.Callback):
            setattr(callback, hook, None)


def _quieten() -> None:
    """Lightning's banners, tips and guesses, none of which applies to a Trainer that we set up."""
    for name in "pytorch_lightning", "lightning_fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
