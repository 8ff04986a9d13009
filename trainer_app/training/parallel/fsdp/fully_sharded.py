"""What the step and the loop call under `trainer.strategy=fsdp`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from torch.distributed.device_mesh import DeviceMesh

from trainer_app.compat.fsdp import attributes_kept_in_conversions
from trainer_app.config.schema import TrainerConfig
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.training.building.builder import Builder
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.parallel import drift
from trainer_app.training.parallel.fsdp import description, explanations, placing, refusals
from trainer_app.training.parallel.fsdp.plan import ShardingPlan, make_plan
from trainer_app.training.parallel.fsdp.sharded_model import ShardedModel
from trainer_app.training.parallel.several_ranks import SeveralRanks

T = TypeVar("T")


class FullySharded(SeveralRanks):
    """The model cut into shards, over all ranks or over those of each node.

    Gradients are reduced after every microbatch, since a rank has no room for whole ones.
    """

    is_sharded = True

    def __init__(
        self, module: pl.LightningModule, config: TrainerConfig, group: Group, builder: Builder
    ) -> None:
        super().__init__(module, group)
        self._config = config
        self._builder = builder
        within_node = config.shard_within == "node"
        shard_ranks, self._copy_ranks = group.split_for_sharding(within_node)
        self._mesh = DeviceMesh.from_group(shard_ranks, group.device.type)
        self._plan: ShardingPlan | None = None
        self._model_copies: list[torch.nn.Module] = []
        self._model: ShardedModel | None = None
        self._syncs_gradients = True
        self._steps_begun = 0

    @property
    def _sharded(self) -> ShardedModel:
        assert self._model is not None
        return self._model

    # Setting up

    def shard(self) -> None:
        if self._plan is not None:
            return
        refusals.check_model(self.module)
        precision = str(self.module.trainer.precision)
        self._plan = make_plan(self.module, self._config, precision, self._mesh.size())
        self._model_copies = placing.place(
            self.module, self._plan, self._mesh, self._group, self._builder
        )

    def wrap(self) -> None:
        super().wrap()
        self.wrap_for_evaluation()
        # A hook before it may still need this rank, and would wait in vain for one that clips.
        self._sharded.settle_before(self.module.trainer.precision_plugin, "clip_gradients")

    def wrap_for_evaluation(self) -> None:
        assert self._plan is not None
        parameters = self.module.named_parameters()
        sharded = {name: parameter for name, parameter in parameters if shards.is_spread(parameter)}
        refusals.check_same_parameters(self.module, sharded)
        self._model = ShardedModel(
            self.module, self._model_copies, self._plan, self._mesh, self._group
        )

    def unwrap(self) -> None:
        if self._model:
            self._model.remove()
        self._model = None

    def check_training(self) -> None:
        trainer: Any = self.module.trainer
        refusals.check_callbacks(trainer.callbacks)
        refusals.check_same_parameters(self.module, self._sharded.parameters)
        refusals.check_gradient_hooks(self._sharded.parameters)
        refusals.check_optimizers(trainer.optimizers, self._sharded.parameters)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the model callable for the `teardown` hooks, and explains torch's errors."""
        try:
            with explanations.explaining_errors(), attributes_kept_in_conversions():
                yield
            self._group.settle()
        finally:
            self.unwrap()

    def describe(self) -> list[tuple[str, str]]:
        optimizers = self.module.trainer.optimizers
        copies = self._group.world_size // self._mesh.size()
        return description.rows(self.module, self._sharded, optimizers, self._mesh.size(), copies)

    # Training

    def begin_step(self) -> None:
        self.check_training()
        self._sharded.forget_gradients()
        self._sharded.find_derived_tensors()
        self._steps_begun += 1
        notes_weights = self._steps_begun == 1 and self._config.check_replicas
        for unit in self._sharded.units.values():
            unit.checksums = {} if notes_weights else None

    def forward(self, function: Callable[[], T], sync_gradients: bool) -> T:
        self._syncs_gradients = sync_gradients
        output = self._sharded.forward(function)
        self._group.settle()
        return output

    def after_zero_grad(self) -> None:
        self._sharded.forget_gradients()

    def manual_step(self, function: Callable[[], T]) -> T:
        return self._sharded.manual_step(function)

    def manual_closure(self, closure: Callable[[], T]) -> T:
        """Also completes the gradients of a plain `loss.backward()`, which we have not seen."""
        loss = self._sharded.manual_step(closure)
        if self._sharded.finish_gradients():
            self._average_over_nodes()
        return loss

    def stand_in_loss(self) -> torch.Tensor:
        """Returns a zero that reaches no parameter. The other ranks need nothing of this one."""
        return torch.zeros((), device=self._group.device.torch_device, requires_grad=True)

    def backward(self, run_backward: Callable[[], None]) -> None:
        self._sharded.backward(run_backward, shows_replicas=self.module.automatic_optimization)
        if self._syncs_gradients:
            self._average_over_nodes()

    def microbatch_backward(self, has_weight: bool) -> AbstractContextManager[None]:
        self._weightless.begin_pass(has_weight)
        return self._sharded.gradients.reporting_uses(self._weightless.note_use)

    def end_microbatches(self) -> None:
        self._weightless.drop_their_gradients(self._group)

    def _average_over_nodes(self) -> None:
        if self._copy_ranks is not None:
            self._sharded.gradients.average_copies(self._copy_ranks)

    def outside_forward(self) -> AbstractContextManager[None]:
        return self._sharded.between_forward_passes()

    def own_gradients(self) -> list[torch.Tensor]:
        return self._sharded.gradients.own_shards()

    def try_alone(self, forward: Callable[[], torch.Tensor | None]) -> None:
        """From here on nothing is sent, so the passes' results are meaningless."""
        if self._model is None:
            self.wrap_for_evaluation()
        self._sharded.exchange.is_alone = True
        try:
            with self.module.trainer.precision_plugin.train_step_context():
                loss = self._sharded.forward(forward)
            if loss is not None:
                self._sharded.backward(loss.backward, shows_replicas=True)
        except Exception:
            self.unwrap()  # FSDP2 cannot go on after an error in a pass, so it is applied anew.
            raise

    # Evaluation

    def prepare_evaluation(self) -> None:
        super().prepare_evaluation()
        self._sharded.find_derived_tensors()

    def without_backward(self, function: Callable[[], T]) -> T:
        output = self._sharded.forward(function)
        self._sharded.access.release_units()
        return output

    def find_drift(self, optimizers: Sequence[torch.optim.Optimizer], step: int) -> str | None:
        """Compares what several ranks hold: replicas, shards on other nodes, and the rates."""
        rates = [group.get("lr", 0) for each in optimizers for group in each.param_groups]
        checksums = {"the learning rate": hash(tuple(map(float, rates)))}  # first, as a cause
        for unit in self._sharded.units.values():
            for name, number in (unit.checksums or {}).items():
                checksums[f"{name} after its forward pass"] = number
        for name, parameter in self._sharded.parameters.items():
            if not shards.is_cut(parameter):
                checksums[name] = checksum(shards.local(parameter))
            elif self._copy_ranks is not None and parameter.requires_grad:
                shard = f"shard {self._mesh.get_local_rank()} of {name}"
                checksums[shard] = checksum(shards.local(parameter))
        return drift.find_among_holders(checksums, self._group, step)
