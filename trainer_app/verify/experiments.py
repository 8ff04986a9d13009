"""Experiments on a module's training_step that show what makes it depend on the layout.

Each cause that is found is switched off before the next is tried. That spoils the module: run them last.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch

from trainer_app.compat.lightning_loop import batch_to_device
from trainer_app.data import seeds
from trainer_app.data.steps import Position
from trainer_app.protocol.heartbeat import Phase
from trainer_app.training import layers as layer_kinds
from trainer_app.training.assembly import Training
from trainer_app.training.checkpoint import snapshot
from trainer_app.verify import attributes, reductions
from trainer_app.verify.digests import digest
from trainer_app.verify.trace import RANDOM, Cause

_SAMPLES = 32


def causes(training: Training) -> list[Cause]:
    module = training.session.project.module
    if not module.automatic_optimization:  # its step cannot be called without training
        listed = {
            "batch_norm": layer_kinds.batch_norms(module),
            "dropout": layer_kinds.dropouts(module),
        }
        return [Cause(kind, names[0]) for kind, names in listed.items() if names] or [
            Cause("manual")
        ]
    training.session.metrics.mute()
    bench = _Bench(training)
    # An experiment that the module does not survive shows nothing, and the comparison stands without it.
    with torch.compiler.set_stance("force_eager"), suppress(Exception):
        bench.run()
    return bench.found


def _copy(value: Any) -> Any:
    return snapshot.rebuilt(value, lambda tensor: tensor.detach().clone())


class _Bench:
    def __init__(self, training: Training) -> None:
        session, trainer = training.session, training.trainer
        self.session, self.trainer, self.module = session, trainer, session.project.module
        self.steps = training.loaders.steps()
        self.found: list[Cause] = []
        self._context: Callable[[], Any] = (
            nullcontext  # without autocast, whose rounding would hide a small flaw
        )
        self._held: list[tuple[attributes.Attribute, Any]] = []
        dtypes = {each.dtype for each in self.module.parameters()}
        single = (
            5e-5 if session.group.device.torch_device.type == "cpu" else 2e-3
        )  # a GPU may multiply in TF32
        self.noise = 2e-2 if dtypes & {torch.float16, torch.bfloat16} else single

    def loss(self, samples: list[Any], seed: int = 0, restore: bool = True) -> tuple[float, float]:
        """The loss of one microbatch, and what training would weigh it by."""
        self.session.rank.mark(Phase.FORWARD, slow=True)
        for attribute, value in self._held if restore else ():
            setattr(attribute.owner, attribute.name, _copy(value))
        batch = batch_to_device(self.trainer, self._collated(samples, 0))
        self.session.seeder.seed_with(seed)
        step = self.module.training_step
        with self._context():
            output: Any = step(batch, *[0][: len(inspect.signature(step).parameters) - 1])
        parts = output if isinstance(output, Mapping) else {"loss": output}
        weight = len(samples) if parts.get("weight") is None else float(parts["weight"])
        return math.nan if parts["loss"] is None else float(parts["loss"].detach()), weight

    def _collated(self, samples: list[Any], seed: int) -> Any:
        seeds.seed_host(seed)
        return self.steps.source.collate([_copy(sample) for sample in samples])

    def _varies(
        self, samples: list[Any], tries: tuple[int, ...] = (0, 0, 0), restore: bool = True
    ) -> bool:
        """`tries` are seeds."""
        first, *others = (self.loss(samples, seed, restore)[0] for seed in tries)
        return any(abs(other - first) > self.noise * abs(first) for other in others)

    def _is_random(self, samples: list[Any]) -> bool:
        return self._varies(samples, (0, 1, 2))

    def run(self) -> None:
        samples = list(itertools.islice(self.steps.upcoming(Position()), _SAMPLES))
        some = samples[: min(8, self.steps.batch.micro)]
        try:
            self.loss(some)
        except Exception:  # it has a kernel for half precision only
            self._context, self.noise = self.trainer.precision_plugin.train_step_context, 2e-2
        moved = self._hold_state(some)
        if self._varies(some):
            generators = [name.removesuffix(RANDOM) for name in moved if name.endswith(RANDOM)]
            self.found.append(Cause("unseeded_step", ", ".join(generators)))
            return
        norms = self._without_batch_norm(some)
        if self._held and self._varies(some, restore=False):
            self.found.append(
                Cause(
                    "moving_state", ", ".join(n for n in moved if n.rpartition(".")[0] not in norms)
                )
            )
        collated = [digest(self._collated(some, seed)) for seed in (0, 0, 1, 2)]
        if collated[0] == collated[1] and len(set(collated)) > 1:
            self.found.append(Cause("random_collate"))
        elif self._without_randomness(some):
            size = 2 if min(self.steps.batch.micro, len(samples)) >= 6 else 1
            groups = [
                samples[start : start + size] for start in range(0, len(samples) - size + 1, size)
            ]
            if kind := reductions.flaw(self.loss, groups, self.noise):
                self.found.append(Cause(kind))

    def _hold_state(self, samples: list[Any]) -> list[str]:
        """Names what a step changes, and has it put back before each later one."""
        found = attributes.find(self.module)
        before = attributes.digests(found)
        self.loss(samples)
        moved = [name for name, mark in attributes.digests(found).items() if mark != before[name]]
        self._held = [(found[n], _copy(found[n].value)) for n in moved if not n.endswith(RANDOM)]
        return moved

    def _without_batch_norm(self, samples: list[Any]) -> list[str]:
        """Bypasses the layers that normalize over the batch, and names those that the step calls."""
        called: list[str] = []
        for name in (names := layer_kinds.batch_norms(self.module)):

            def bypass(features: torch.Tensor, name: str = name) -> torch.Tensor:
                called.append(name)
                return features

            self.module.get_submodule(name).forward = bypass
        if names:
            self.loss(samples)
        self.found += [Cause("batch_norm", name) for name in called[:1]]
        return called

    def _without_randomness(self, samples: list[Any]) -> bool:
        """Whether the loss no longer depends on the seed, once dropout is off."""
        if not self._is_random(samples):
            return True
        layers = layer_kinds.dropouts(self.module)
        for name in layers:
            self.module.get_submodule(name).training = False
        if layers and not self._is_random(samples):
            self.found.append(Cause("dropout", layers[0]))
            return True
        self.module.eval()  # functional dropout follows its module's mode
        random = self._is_random(samples)
        self.found.append(Cause("random_step") if random else Cause("dropout", "".join(layers[:1])))
        return not random
