"""DDP in which Lightning's one batch is a whole optimizer step.

Lightning runs the first microbatch as it would any batch. `backward` then runs the rest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app import transfer
from trainer_app.data import seeds
from trainer_app.data.loading import Microbatch
from trainer_app.data.steps import Step
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training import closures, private, states
from trainer_app.training.checkpoint.live.weights import of_another_model
from trainer_app.training.cluster import Cluster
from trainer_app.training.finite import Losses
from trainer_app.training.logs import Logs
from trainer_app.training.metrics.throughput import Throughput
from trainer_app.training.replica import Replica
from trainer_app.training.weighting import Weighting

_HALF = "16-mixed", "16-true"
_TRANSFER = "transfer_batch_to_device", "on_after_batch_transfer"


class StepStrategy(DDPStrategy):
    lightning_module: pl.LightningModule
    _replica: Replica

    def __init__(self, rank: Rank, group: Group, logs: Logs) -> None:
        super().__init__(
            parallel_devices=[group.device.torch_device] * rank.place.devices,
            cluster_environment=Cluster(rank.place),
        )
        self.rank, self.group, self.logs = rank, group, logs
        self.losses, self.throughput = Losses(), Throughput(group.device.torch_device)
        self.before_setup: Callable[[], None] = lambda: None
        self.checkpoint: dict[str, Any] | None = None  # already read, for `load_checkpoint`
        self.load_weights: Callable[[Mapping[str, Any]], None] | None = (
            None  # in place of Lightning's way
        )
        self.defers_optimizers = False  # a resume loads them itself, after the start hooks
        self.stepped: list[
            Any
        ] = []  # with manual optimization: the optimizers, since the last backward pass
        self.slow = True  # until the first step is done
        self.add_up: Callable[[Sequence[float]], Sequence[float]] = lambda n: group.sum(
            n, "tag"
        )  # once per step
        self.counted = True  # whether the last step was weighed by counts, or may have been
        self.watches_gradients = False  # a hook does, right after the backward pass
        self.after_start: Callable[[], None] = lambda: None
        self.after_training: Callable[[], None] = lambda: None
        self._undo_filler: Callable[[], None] | None = None
        self._transfer_hooked = self._own_optimizer_step = True

    def setup_distributed(self) -> None:
        self.set_world_ranks()

    def setup(self, trainer: pl.Trainer) -> None:
        self.precision_plugin.convert_module(self.lightning_module)
        self.before_setup()
        owners = self.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
        self._transfer_hooked = any(
            is_overridden(hook, owner) for hook in _TRANSFER for owner in owners
        )
        self._own_optimizer_step = is_overridden("optimizer_step", self.lightning_module)
        super().setup(trainer)

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        if self._transfer_hooked:
            return super().batch_to_device(batch, device, dataloader_idx)
        return transfer.to_device(batch, device or self.group.device.torch_device)

    def configure_ddp(self) -> None:
        module, config = self.lightning_module, self.rank.config.trainer
        if config.compile:
            # A CUDA graph's next run would overwrite the losses and the gradients that are still held.
            mode = (
                "default" if config.compile in (True, "default") else "max-autotune-no-cudagraphs"
            )
            module.training_step = torch.compile(module.training_step, mode=mode)  # type: ignore[method-assign]
        # From its last gradient on, this rank only waits, and is not the stuck one.
        self._replica = Replica(module, config, self.group, lambda: self.mark(Phase.UPDATING))
        self.model = self._replica.wrap()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint, self.checkpoint = self.checkpoint, None
        return checkpoint or super().load_checkpoint(*args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.precision_plugin.convert_module(
            self.lightning_module
        )  # or float64 weights would pass through float32
        try:
            if self.load_weights:
                self.load_weights(checkpoint)
            else:
                super().load_model_state_dict(checkpoint, strict)
        except RuntimeError as error:
            raise of_another_model(error) from None

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        if self.defers_optimizers:
            checkpoint["lr_schedulers"] = []  # which Lightning would load next
        else:
            super().load_optimizer_state_dict(checkpoint)

    def mark(self, phase: Phase) -> None:
        self.rank.mark(phase, self.slow)

    def seed(self, *names: object) -> None:
        seeds.seed_all(seeds.derive(self.rank.config.seed, *names), self.group.device.torch_device)

    def begin_step(self, steps: Iterator[Step], number: int) -> Step | None:
        """Loads the next step's first microbatch, which is then `self.micro`."""
        self.throughput.start_step()
        self.rank.heartbeat.microbatches += 1
        self.mark(Phase.LOADING)
        if (step := next(steps, None)) is not None:
            self._step, self._number = step, number
            self._micros: list[
                Microbatch
            ] = []  # kept, because an optimizer such as LBFGS runs the step several times
            self._take(0)
            self.throughput.loaded()
        return step

    def _take(self, turn: int) -> None:
        if turn == len(self._micros):
            self._micros.append(next(self._step.microbatches))
        self.micro, self._turn = self._micros[turn], turn
        self.logs.stage, self.logs.size = "train", len(self.micro.indices)
        self.seed("step", self._number, turn * self.group.world_size + self.group.rank)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._arguments = args[1:]
        module = self.lightning_module
        if self._replica.is_stale():
            self.model = module
            self.model = self._replica.wrap()
        if not module.automatic_optimization:
            return self._manual_step(*args)
        if self._turn:
            self._take(0)
        # Until they are rescaled, gradients may be off by the count per sample, for which fp16 has no room.
        early = self.counted or self.watches_gradients or self.precision_plugin.precision in _HALF
        self._weighting = Weighting(
            self._step.samples, self.group.world_size, module, self.add_up, early
        )
        return self._forward(args[0])

    def _manual_step(self, *args: Any) -> Any:
        self.mark(Phase.FORWARD)
        self.stepped = []
        undo = None if self.micro.indices else states.remember(self.lightning_module)
        output = super().training_step(*args)
        if undo:
            undo()
        return output

    def _forward(self, batch: Any) -> Any:
        self.mark(Phase.FORWARD)
        if not self.micro.indices and not self._undo_filler:
            self._undo_filler = states.remember(self.lightning_module)
        last = self._turn + 1 == self._step.microbatch_count
        with self.precision_plugin.train_step_context():
            return self._replica.forward(lambda: self._weigh(batch), last, self._number)

    def _weigh(self, batch: Any) -> Any:
        """Runs the module's step, and notes what its loss weighs. A step that returns None leaves its samples out."""
        output = (
            None
            if self.micro.batch is None
            else self.lightning_module.training_step(batch, *self._arguments)
        )
        parts = output if isinstance(output, Mapping) else {"loss": output}
        if "loss" not in parts or not isinstance(parts["loss"], torch.Tensor | None):
            raise Failed(
                f"training_step returned {output!r:.200}.\nReturn the loss, a dict with a 'loss', or None."
            )
        count, size = parts.get("weight"), len(self.micro.indices)
        self._counted = count is not None
        weight = 0.0 if parts["loss"] is None else float(1 if count is None else count)
        if not weight >= 0:
            raise Failed(
                f"training_step returned the weight {weight}.\nReturn the count that its loss is a mean over."
            )
        self._weight = (weight if self._counted else weight * size) if size else 0.0
        stand_in = self._replica.stand_in(parts["loss"], left_out=not weight)
        return output if stand_in is None else {**parts, "loss": stand_in}

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        module, step = self.lightning_module, self._step
        if not module.automatic_optimization:
            self.stepped = []  # this pass may reach their parameters too
            self.losses.note(self._number, self.micro.indices, closure_loss)
            factor = len(self.micro.indices) * self.world_size / step.samples
            return super().backward(closure_loss * factor, optimizer, *args, **kwargs)
        self.weighted_losses = []
        for turn in range(step.microbatch_count):
            loss = closure_loss if turn == 0 else self._next_loss(turn)
            last = turn + 1 == step.microbatch_count
            self.mark(Phase.BACKWARD)
            if self._weight:
                self.losses.note(self._number, self.micro.indices, loss)
                self.weighted_losses.append((loss.detach(), self._weight))
            if last:
                self.throughput.ready()
            factor = self._weighting.factor(self._weight, self._counted, last)
            super().backward(loss if factor == 1 else loss * factor, optimizer, *args, **kwargs)
        self._after_backward()
        return closure_loss.detach()

    def _next_loss(self, turn: int) -> torch.Tensor:
        self.rank.heartbeat.microbatches += 1
        self.mark(Phase.LOADING)
        self.throughput.loading()
        self._take(turn)
        self.throughput.loaded()
        batch = self.micro.batch
        output = self._forward(
            None if batch is None else private.to_device(self.lightning_module.trainer, batch)
        )
        loss: torch.Tensor = output["loss"] if isinstance(output, Mapping) else output
        return loss

    def _after_backward(self) -> None:
        module = self.lightning_module
        self.mark(Phase.UPDATING)
        if self._undo_filler:
            self._undo_filler()
            self._undo_filler = None
        if self.slow:
            self._replica.check_gradients()
        self._weighting.finish()
        if self._weighting.total:
            self.counted = self._weighting.counted
        else:  # every microbatch was left out: without gradients, no parameter moves
            module.zero_grad()
        if self._weighting.kinds[True]:
            self.throughput.tokens += self._weighting.own
        self.logs.size = len(self._micros[0].indices)
        self.seed(
            "update", self._number
        )  # alike on all ranks, for an optimizer or a hook that draws noise

    def wrap_closure(self, closure: closures.Closure) -> closures.Closure:
        """With automatic optimization: the closure that the module's `optimizer_step` gets."""
        if self._own_optimizer_step or closures.reads_its_loss(self.optimizers[0]):
            return closures.of_whole_step(closure, self._automatic_share, self.group, self.logs)
        return closure

    def _automatic_share(self, loss: Any) -> closures.Share:
        return self.weighted_losses, self._weighting.total

    def _manual_share(self, loss: Any) -> closures.Share:
        samples = len(self.micro.indices)
        return [(loss, samples)] if samples else [], self._step.samples

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        def unless_left_out() -> Any:
            """With None, a loss scaler skips the step."""
            loss = closure()
            return loss if self._weighting.total else None

        if self.lightning_module.automatic_optimization:
            return super().optimizer_step(optimizer, unless_left_out, *args, **kwargs)
        self.stepped.append(optimizer)
        if closures.reads_its_loss(optimizer):
            closure = closures.of_whole_step(closure, self._manual_share, self.group, self.logs)
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def on_train_start(self) -> None:
        """Unlike a callback's, it runs after the module's."""
        self.after_start()

    def on_train_end(self) -> None:
        """Unlike a callback's, it runs after the module's."""
        self.after_training()

    def all_gather(
        self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False
    ) -> torch.Tensor:
        """Shares are not padded, so ranks may bring unequal lengths, on which a collective would abort or hang."""
        if group not in (None, dist.group.WORLD) or self.world_size == 1:
            return super().all_gather(tensor, group, sync_grads)
        most, least = self.group.max([tensor.numel(), -tensor.numel()], "tag")
        if most == -least:
            return super().all_gather(tensor, group, sync_grads)
        if self.logs.stage == "train":
            raise Failed(
                f"all_gather got {-least:.0f} elements on one rank and {most:.0f} on another in step {self._number}.\n"
                "Set data.drop_last=true, and a global batch that ranks × accumulation divides."
            )
        return torch.cat(self.group.all_gather(tensor.detach().cpu())).to(tensor.device)[None]

    def on_validation_start(self) -> None:
        module = self.lightning_module
        if self.model is not module:
            ignored = private.ignored_by_ddp(module)
            for name, buffer in module.named_buffers():
                if name not in ignored:
                    self.group.broadcast_tensor(buffer)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Not through DDP, whose forward pass is a collective: ranks may have unequal numbers of batches."""
        with self.precision_plugin.val_step_context():
            return self.lightning_module.validation_step(*args, **kwargs)
