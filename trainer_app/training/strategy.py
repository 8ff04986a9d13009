"""The Lightning strategy of a rank. It hands Lightning's calls on to our own parts.

It is a `DDPStrategy`, so that `self.all_gather`, `trainer.strategy.reduce` and the like work as
users know them. But the ranks are already running, and `parallel/` wraps the model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app import transfer
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.protocol.rank import Rank
from trainer_app.training import stock_differences
from trainer_app.training.checkpoint.live.weights import of_another_model
from trainer_app.training.checkpoint.store import CheckpointStore
from trainer_app.training.cluster import KnownCluster
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.parallel.base import Parallelism
from trainer_app.training.project import forward_method
from trainer_app.training.step.manual import ManualOptimization
from trainer_app.training.user_hooks import UserHooks

_TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")


@dataclass(frozen=True)
class PreloadedCheckpoint:
    """A checkpoint that has already been read, and how Lightning is to load it."""

    content: dict[str, Any]
    load_weights: Callable[[Any], None] | None = None  # in place of Lightning's way
    skips_optimizers: bool = False  # and schedulers, because they are restored later
    prepare_optimizers: Callable[[Any], None] | None = None  # just before Lightning loads them


class RankStrategy(DDPStrategy):
    """The arguments after `checkpoint` are for training only.

    `prepare_weights` runs once the module has its layers and its precision, before it is wrapped.
    """

    lightning_module: pl.LightningModule

    def __init__(
        self,
        rank: Rank,
        group: Group,
        parallelism: Parallelism,
        metrics: MetricCollector,
        checkpoint: PreloadedCheckpoint | None,
        store: CheckpointIO | None = None,
        manual: ManualOptimization | None = None,
        prepare_weights: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(
            parallel_devices=[group.device.torch_device] * rank.place.devices,
            cluster_environment=KnownCluster(rank.place),
            checkpoint_io=store,
        )
        self.parallelism = parallelism
        self._compile = rank.config.trainer.compile
        self._is_deterministic = bool(rank.config.trainer.deterministic)
        self._group = group
        self._metrics = metrics
        self._checkpoint = checkpoint
        self._manual = manual
        self._prepare_weights = prepare_weights
        self._has_transfer_hooks = True
        self._user_hooks = UserHooks(parallelism.module)

    # Setting up

    @property
    def launcher(self) -> None:
        """None, since the ranks are running. Lightning would refuse DDP's own in a notebook."""

    def setup_environment(self) -> None:
        """Refuses what cannot run here. All callbacks are known now, and no other hook has run."""
        stock_differences.check_before_setup(self._user_hooks.callbacks(), self.lightning_module)
        super().setup_environment()

    def setup_distributed(self) -> None:
        """Only sets Lightning's ranks, since `Group` has joined the process group."""
        self.set_world_ranks()

    def setup(self, trainer: pl.Trainer) -> None:
        """Prepares the weights, moves the module to its device, wraps it and makes optimizers."""
        self.parallelism.shard()
        self.precision_plugin.convert_module(self.lightning_module)
        if self._prepare_weights:
            self._prepare_weights()
        owners = [self.lightning_module, trainer.datamodule]  # type: ignore[attr-defined]
        self._has_transfer_hooks = any(
            is_overridden(hook, owner) for hook in _TRANSFER_HOOKS for owner in owners
        )
        can_broadcast_weights = dist.is_initialized() and not self.parallelism.is_sharded
        if can_broadcast_weights or trainer.state.fn == TrainerFn.FITTING:
            super().setup(trainer)
        else:  # as Lightning does, but for that broadcast
            self.model_to_device()
            self.parallelism.wrap_for_evaluation()
            self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        """Compiles `training_step` if the config says so, and has the module wrapped."""
        if self._compile:
            # Never CUDA graphs: a replay would overwrite losses and gradients that are still held.
            mode = "max-autotune-no-cudagraphs"
            if self._compile in (True, "default"):
                mode = "default"
            name = forward_method(self.lightning_module)
            # By default, a second shape replaces the graph by a general one that rounds otherwise.
            # A step's result then depends on what this process has seen, which a resume forgets.
            dynamic = False if self._is_deterministic else None
            method = getattr(self.lightning_module, name)
            compiled = torch.compile(method, mode=mode, dynamic=dynamic)
            setattr(self.lightning_module, name, compiled)
        self.parallelism.wrap()

    @property
    def model(self) -> torch.nn.Module | None:
        """The module in its wrapper, if it has one."""
        wrapper = self.parallelism.wrapper
        if wrapper is None:
            return self.lightning_module
        return wrapper

    @model.setter
    def model(self, module: torch.nn.Module | None) -> None:
        """Does nothing. Lightning only ever assigns the module, or what it has just read here."""

    def teardown(self) -> None:
        """Lets go of the wrapper, and moves the module back to the CPU. A sharded one stays."""
        if self.parallelism.is_sharded:
            self.precision_plugin.teardown()
            self.checkpoint_io.teardown()
            return
        self.parallelism.unwrap()
        super().teardown()

    # Checkpoints

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Returns the checkpoint that has already been read."""
        if self._checkpoint is None:
            return super().load_checkpoint(*args, **kwargs)
        return self._checkpoint.content

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Loads the weights, and refuses those of another model."""
        self.parallelism.shard()
        # Without this, float64 weights would pass through float32.
        self.precision_plugin.convert_module(self.lightning_module)
        try:
            if self._checkpoint and self._checkpoint.load_weights:
                self._checkpoint.load_weights(checkpoint)
            else:
                super().load_model_state_dict(checkpoint, strict)
        except RuntimeError as error:
            raise of_another_model(error) from None
        if not self.lightning_module.trainer.training:
            self._checkpoint = None  # an evaluation loads nothing more

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        """Loads the optimizers, unless that is left for later. This ends a training's load."""
        if self._checkpoint and self._checkpoint.skips_optimizers:
            checkpoint["lr_schedulers"] = []  # which Lightning would load next
        else:
            if self._checkpoint and self._checkpoint.prepare_optimizers:
                self._checkpoint.prepare_optimizers(checkpoint)
            super().load_optimizer_state_dict(checkpoint)
        self._checkpoint = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Hands the checkpoint to the store: on rank 0, or on every rank if each has a shard."""
        store = self.checkpoint_io
        if isinstance(store, CheckpointStore) and store.needs_every_rank:
            store.save_checkpoint(checkpoint, filepath, storage_options)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Returns the weights for a checkpoint."""
        return self.parallelism.state_dict()

    # Training

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        """Moves a batch. Without hooks that could change it, its labels are kept on the host."""
        if self._has_transfer_hooks:
            return super().batch_to_device(batch, device, dataloader_idx)
        return transfer.to_device(batch, device or self._group.device.torch_device)

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Runs a backward pass with its hooks. `manual_backward` arrives here too."""
        if self._manual and not self.lightning_module.automatic_optimization:
            closure_loss = self._manual.before_backward(closure_loss)
        module = self.lightning_module
        precision = self.precision_plugin
        with self.parallelism.outside_forward():
            self.pre_backward(closure_loss)
            loss = precision.pre_backward(closure_loss, module)
            self.parallelism.backward(
                lambda: precision.backward(loss, module, optimizer, *args, **kwargs)
            )
            loss = precision.post_backward(loss, module)
            self.post_backward(loss)
        return loss

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Runs the closure, clips and updates. A manual `optimizer.step()` arrives here too."""
        if self.lightning_module.automatic_optimization:
            closure = partial(self._run_microbatches, closure)
        elif self._manual:
            closure = self._manual.before_optimizer_step(optimizer, closure)
            closure = partial(self.parallelism.manual_closure, closure)
        with self.parallelism.outside_forward():
            return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def _run_microbatches(self, closure: Callable[[], Any]) -> Any:
        """Runs the closure, and makes what it has logged known to the hooks of the update."""
        loss = closure()
        self._metrics.end_microbatches()
        if self._user_hooks.reads_metrics_in_update:
            self._metrics.reduce_step()
        return loss

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduces a tensor over the ranks, also one on the CPU in a run on GPUs.

        Gloo cannot average in every release of torch, and Lightning makes up for that only if
        Gloo is the group's sole backend.
        """
        self._group.settle()
        is_on_cpu = isinstance(tensor, torch.Tensor) and tensor.is_cpu
        if is_on_cpu and reduce_op in ("mean", "avg") and dist.is_initialized():
            total = super().reduce(tensor, group, "sum")
            return total.copy_(total / dist.get_world_size(group))
        return super().reduce(tensor, group, reduce_op)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Waits for all ranks, of which some may still need this one's shards."""
        self._group.settle()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Returns the object of rank `src`, which may first need this rank's shards to make it."""
        self._group.settle()
        return super().broadcast(obj, src)

    def all_gather(
        self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False
    ) -> torch.Tensor:
        """Gathers tensors, which may differ in length because no sample is repeated.

        A collective would abort or hang on those. In evaluation they are joined instead.
        """
        if group not in (None, dist.group.WORLD) or self.world_size == 1:
            return super().all_gather(tensor, group, sync_grads)
        size = tensor.numel()
        largest, negated_smallest = self._group.max([size, -size], "the sizes in all_gather")
        smallest = -negated_smallest
        if largest == smallest:
            return super().all_gather(tensor, group, sync_grads)
        if self._metrics.training_step is not None:
            raise Failed(
                f"all_gather got {smallest:.0f} elements on one rank and {largest:.0f} on another "
                f"in step {self._metrics.training_step}.\n"
                "Set data.drop_last=true, and a global batch that ranks × accumulation divides."
            )
        joined = torch.cat(self._group.all_gather(tensor.detach().cpu()))
        return joined.to(tensor.device).unsqueeze(0)

    # Evaluation and prediction

    def _after_start_hooks(self) -> None:
        """Gives every rank the same model to evaluate."""
        self.parallelism.prepare_evaluation()

    on_validation_start = on_test_start = on_predict_start = _after_start_hooks

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module directly. DDP's forward pass would wait for ranks that have run out."""
        step = partial(self.lightning_module.validation_step, *args, **kwargs)
        with self.precision_plugin.val_step_context():
            return self.parallelism.without_backward(step)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Does the same for the test split."""
        step = partial(self.lightning_module.test_step, *args, **kwargs)
        with self.precision_plugin.test_step_context():
            return self.parallelism.without_backward(step)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Does the same for a prediction."""
        step = partial(self.lightning_module.predict_step, *args, **kwargs)
        with self.precision_plugin.predict_step_context():
            return self.parallelism.without_backward(step)

    def _after_end_hooks(self) -> None:
        """Stays for a rank on which such a hook calls the sharded model."""
        self._group.settle()

    on_train_end = on_validation_end = on_test_end = on_predict_end = _after_end_hooks
