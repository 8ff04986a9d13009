"""A rank's part in `command=verify`: the real training, watched for a few steps.

The first run stores its gradients and weights. Each later run measures its own against them after every step, and then
takes the first run's weights. So every step is compared from the same weights, and rounding never compounds.
"""

import signal
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.errors import Failed
from trainer_app.plan.plan import Plan
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.training.fit import Training
from trainer_app.training.saving import Saving
from trainer_app.training.session import Session
from trainer_app.verify import attributes, experiments, gaps
from trainer_app.verify.gaps import Tensors
from trainer_app.verify.tap import Tap
from trainer_app.verify.trace import StepTrace, Trace, VerifyTask


class Recorder(pl.Callback):
    trace: Trace

    def __init__(self, session: Session, scratch: Path, role: str, steps: int) -> None:
        self.session, self.scratch, self.role, self.left = session, scratch, role, steps
        self.first, self.tap = session.group.rank == 0, Tap(session.loaders)
        self._gradients: Tensors = {}
        self._before: Tensors = {}
        self._manual_losses: list[tuple[torch.Tensor, float]] = []

    def _state(self) -> tuple[Tensors, Tensors]:
        """The trained parameters, and the buffers that a checkpoint holds."""
        module = self.session.module
        saved = module.state_dict().keys()
        return (
            {name: each.detach() for name, each in module.named_parameters() if each.requires_grad},
            {name: each for name, each in module.named_buffers() if name in saved},
        )

    def _exchange(self, name: str, **content: Tensors) -> dict[str, Tensors]:
        """The first run stores its content and gets nothing. A later one gets the first run's, if it came that far."""
        path = self.scratch / f"{name}.pt"
        if self.role != "layout":
            return (
                dict(torch.load(path, "cpu", weights_only=True, mmap=True)) if path.exists() else {}
            )
        try:
            torch.save(content, path)
        except (OSError, RuntimeError) as error:
            raise Failed(
                f"cannot write {path}: {error}\nSet TMPDIR to a folder with room for the weights."
            ) from None
        return {}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Drops a ModelCheckpoint of the user's, or of the module's, which may point into a real run."""
        callbacks: list[pl.Callback] = vars(trainer)["callbacks"]
        kept = [
            each
            for each in callbacks
            if isinstance(each, Saving) or not isinstance(each, pl.callbacks.Checkpoint)
        ]
        vars(trainer)["callbacks"] = kept

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        steps, place = self.session.loaders.steps(), self.session.rank.place
        batch = steps.batch
        self.trace = Trace(
            Plan(
                place.launcher,
                place.nodes,
                place.devices,
                batch,
                {},
                backend=self.session.group.device.backend,
            ).layout(),
            batch.describe(),
            batch.size,
            batch.world,
            batch.accumulation,
            batch.micro,
            str(trainer.precision),
            on_gpu=place.gpu is not None,
            data=steps.source.key,
            own_order=isinstance(steps, StreamStepSource)
            and (steps.stream.sharded or steps.settings.workers > 1),
        )
        if self.first and self.role != "resumed":
            own = gaps.sketches(dict(pl_module.named_parameters()))
            if theirs := self._exchange("initial", weights=own):
                self.trace.initial = gaps.between(own, theirs["weights"], share=0)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._gradients, self._manual_losses = {}, []
        if self.left == 1 and self.role == "stopped":
            self.session.rank.heartbeat.signal = signal.SIGTERM
        if self.first:
            self._attributes = attributes.digests(
                attributes.find(pl_module, self.session.callbacks)
            )
            self._rates = [
                float(group.get("lr") or 0)
                for each in trainer.optimizers
                for group in each.param_groups
            ]
            if self.role != "layout":
                self._before = {
                    name: each.to("cpu", copy=True) for name, each in self._state()[0].items()
                }

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        if not pl_module.automatic_optimization:  # the loss is already scaled by this rank's share
            self._manual_losses.append((loss.detach(), 1.0))

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        """Before clipping. An optimizer that runs the step several times is judged by the first."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Lightning leaves the unscaling to a fused optimizer.
        scale = scaler.get_scale() if scaler and optimizer.defaults.get("fused") else 1
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for name, each in pl_module.named_parameters() if self.first else ():
            if id(each) in stepped and each.grad is not None and name not in self._gradients:
                self._gradients[name] = gaps.flat(each.grad) / scale

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        session = self.session
        session.rank.mark(Phase.GATHERING, slow=True)
        losses = (
            session.strategy.weighted_losses
            if pl_module.automatic_optimization
            else self._manual_losses
        )
        ranks = session.group.gather(
            (self.tap.samples, [(float(loss), weight) for loss, weight in losses])
        )
        if self.first:
            self._note(
                [sample for samples, _ in ranks for sample in samples],
                [x for _, own in ranks for x in own],
            )
        if self.role != "layout" and session.group.world_size > 1:
            for parameter in self._state()[0].values():
                session.group.broadcast_tensor(parameter)
        self.left -= 1
        if self.left == 0 and self.role == "reference":
            self.trace.causes = experiments.causes(session, trainer)
        if self.first:
            self.trace.write(self.scratch / f"{self.role}.json")
        session.group.barrier("barrier")
        if self.left == 0 and self.role != "stopped":
            raise Ended(Outcome("finished"))

    def _note(self, samples: list[list[str]], losses: list[tuple[float, float]]) -> None:
        total = sum(weight for _, weight in losses) or 1
        step = StepTrace(
            self.session.loaders.position.step,
            sorted(samples),
            loss=sum(loss * weight for loss, weight in losses) / total,
            loss_size=sum(abs(loss) * weight for loss, weight in losses) / total,
            rates=self._rates,
            attributes=self._attributes,
            overflowed=not all(each.sum().isfinite() for each in self._gradients.values()),
        )
        self.trace.steps.append(step)
        weights, buffers = self._state()
        sketches = gaps.sketches(self._gradients)
        if not (
            theirs := self._exchange(
                f"step-{step.step}", gradients=sketches, weights=weights, buffers=buffers
            )
        ):
            return
        step.gradients = gaps.between(sketches, theirs["gradients"])
        step.buffers = gaps.between(
            gaps.sketches(buffers), gaps.sketches(theirs["buffers"]), share=0
        )
        stored = theirs["weights"] | theirs["buffers"]
        step.unequal = [
            name for name, own in (weights | buffers).items() if not _equal(own, stored.get(name))
        ]
        unequal = set(step.unequal)
        if unequal:
            step.weights = gaps.of_updates(
                weights, theirs["weights"], self._before, self._gradients
            )
        for name, own in weights.items():
            if name in unequal and name in stored and stored[name].shape == own.shape:
                own.copy_(stored[name])


def _equal(own: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or (own.shape, own.dtype) != (other.shape, other.dtype):
        return False
    own, other = own.cpu().to_dense(), other.to_dense()
    return own.equal(other) or bool(
        own.isnan().any() and torch.allclose(own, other, rtol=0, atol=0, equal_nan=True)
    )


def main(rank: Rank, task: VerifyTask) -> Outcome:
    training = Training(rank, task.train)
    training.saving.enabled = task.role == "stopped"
    try:
        training.run(Recorder(training.session, Path(task.scratch), task.role, task.steps))
    except Ended as ended:
        return ended.outcome
    return Outcome("finished")
