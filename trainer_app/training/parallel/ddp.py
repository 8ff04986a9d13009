"""DDP: every rank holds the whole model, and gradients are averaged once per step."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from trainer_app.compat.torch import allow_compiling, ignored_by_ddp
from trainer_app.config.schema import TrainerConfig
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed, Refused
from trainer_app.training.parallel import drift
from trainer_app.training.parallel.gradient_order import OrderRecorder
from trainer_app.training.parallel.several_ranks import SeveralRanks
from trainer_app.training.parallel.zero_loss import sparse_weights, zero_loss

T = TypeVar("T")

_TORCHS_BUCKET_CAP_MB = 25
_UNUSED_FIX = "Set trainer.find_unused_parameters=true, or list them in freeze."


class DataParallel(SeveralRanks):
    """The module as one of DDP's replicas.

    `on_gradients_ready` is called once this rank has all of its gradients and only waits for the
    others, so that it is not taken for the rank that hangs.
    """

    def __init__(
        self,
        module: pl.LightningModule,
        config: TrainerConfig,
        group: Group,
        on_gradients_ready: Callable[[], None],
    ) -> None:
        super().__init__(module, group)
        self._config = config
        self._on_gradients_ready = on_gradients_ready
        self._ddp: DistributedDataParallel | None = None
        self._requires_grad: list[tuple[torch.nn.Parameter, bool]] = []  # when DDP was built
        self._recorder: OrderRecorder | None = None
        self._last_hook: RemovableHandle | None = None  # on the gradient that is finished last
        self._buffers_are_shared = False

    @property
    def wrapper(self) -> DistributedDataParallel | None:
        return self._ddp

    def wrap(self) -> None:
        super().wrap()
        module = self.module
        _refuse_lazy_layers(module)
        if self._group.device.is_accelerator:
            _refuse_sparse_gradients(module)
        self._requires_grad = [(p, p.requires_grad) for p in module.parameters()]
        is_manual = not module.automatic_optimization
        self._ddp = DistributedDataParallel(
            module,
            device_ids=None,  # with them, DDP would move its arguments, and fail on finding none
            find_unused_parameters=self._config.find_unused_parameters or is_manual,
            bucket_cap_mb=self._bucket_cap_mb(),
            gradient_as_bucket_view=not is_manual,
        )
        allow_compiling(self._ddp)
        if self._buffers_are_shared:  # DDP would send them again before the next forward pass
            self._ddp.broadcast_buffers = False
        if self._config.compress_gradients:
            self._ddp.register_comm_hook(None, _compress)
        self._arrange_buckets(self._ddp)

    def _bucket_cap_mb(self) -> float | None:
        """Returns None for torch's default, since only then does DDP start with a small bucket."""
        if self._config.bucket_cap_mb == _TORCHS_BUCKET_CAP_MB and self.gradient_order is not None:
            return None
        return self._config.bucket_cap_mb

    def _arrange_buckets(self, ddp: DistributedDataParallel) -> None:
        """Repeats the order of gradients that the run has found, or lets the next step find it."""
        ignored = ignored_by_ddp(self.module)
        parameters = {
            name: parameter
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad and name not in ignored
        }
        order = self.gradient_order
        if ddp.find_unused_parameters:  # DDP then keeps the buckets that it began with
            self._report_after(next(iter(parameters.values())))
        elif order is None:
            self._replay(list(reversed(parameters.values())))
        elif set(order) == parameters.keys():
            self._replay([parameters[name] for name in order])
        else:
            self._recorder = OrderRecorder(parameters, self._keep_order)

    def _replay(self, in_order: Sequence[torch.Tensor]) -> None:
        """Runs an empty backward pass in that order, by which DDP then groups its buckets."""
        self._report_after(in_order[-1])
        loss = self.forward(lambda: zero_loss(self.module, reversed(in_order)), sync_gradients=True)
        loss.backward()
        self.module.zero_grad()

    def _keep_order(self, names: list[str]) -> None:
        """Runs at the end of the first backward pass that is all-reduced."""
        self.gradient_order = names
        self._on_gradients_ready()
        self._report_after(self.module.get_parameter(names[-1]))

    def _report_after(self, last: torch.Tensor) -> None:
        """Has `on_gradients_ready` called whenever that parameter has its gradient."""
        self._last_hook = last.register_post_accumulate_grad_hook(
            lambda _: self._on_gradients_ready()
        )

    def unwrap(self) -> None:
        for hooks in self._recorder, self._last_hook:
            if hooks:
                hooks.remove()
        self._recorder = None
        self._last_hook = None
        self._ddp = None

    def begin_step(self) -> None:
        """Builds DDP anew if need be: it reduces what was trainable when it was built."""
        if any(parameter.requires_grad != then for parameter, then in self._requires_grad):
            self.unwrap()
            gc.collect()  # the old one's hooks go with it
            self.wrap()

    def forward(self, function: Callable[[], T], sync_gradients: bool) -> T:
        assert self._ddp is not None
        if self._recorder:
            self._recorder.before_forward(sync_gradients)
        _redirect_next_forward(self.module, function)
        try:
            if sync_gradients:
                return self._ddp()
            with self._ddp.no_sync():
                return self._ddp()
        except RuntimeError as error:
            if "Expected to have finished reduction" not in str(error):
                raise
            step = self.module.global_step
            raise Failed(
                f"some parameters got no gradient in step {step}.\n{_UNUSED_FIX}"
            ) from None

    def microbatch_backward(self, has_weight: bool) -> AbstractContextManager[None]:
        if not self._config.find_unused_parameters:  # so every pass reaches all parameters
            return nullcontext()
        self._weightless.begin_pass(has_weight)
        return self._weightless.noting_uses()

    def end_microbatches(self) -> None:
        if self._config.find_unused_parameters:
            self._weightless.drop_their_gradients(self._group)

    def share_buffers_after_each_step(self) -> None:
        self._buffers_are_shared = True

    def check_for_unused_parameters(self) -> None:
        assert self._ddp is not None
        if self._ddp.find_unused_parameters:
            return
        ignored = ignored_by_ddp(self.module)
        unused = [
            name
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad and parameter.grad is None and name not in ignored
        ]
        if unused:
            raise Failed(
                f"{len(unused)} parameters got no gradient, such as {', '.join(unused[:5])}.\n"
                f"{_UNUSED_FIX}"
            )

    def find_drift(self, optimizers: Sequence[torch.optim.Optimizer], step: int) -> str | None:
        return drift.find(self.module, optimizers, self._group, step)


def _refuse_lazy_layers(module: torch.nn.Module) -> None:
    lazy = [name for name, tensor in module.state_dict(keep_vars=True).items() if is_lazy(tensor)]
    if lazy:
        raise Refused(
            f"{lazy[0]} belongs to a lazy layer and has no shape yet, so several ranks cannot "
            "share it.\nCall the module once on an example input at the end of its __init__ or "
            "in its setup(), or train on one device."
        )


def _refuse_sparse_gradients(module: torch.nn.Module) -> None:
    ignored = ignored_by_ddp(module)
    sparse = [name for name in sparse_weights(module) if f"{name}.weight" not in ignored]
    if sparse:
        raise Refused(
            f"{sparse[0]} is an embedding with sparse=True, and GPUs cannot all-reduce sparse "
            "gradients.\nBuild it with sparse=False, and use Adam in place of any SparseAdam. "
            "Or train on one device."
        )


def _redirect_next_forward(module: torch.nn.Module, function: Callable[[], Any]) -> None:
    """Makes the module's next `forward` call `function`, inside which it is the module's own again.

    DDP only calls `forward`, and it is `training_step` that has to run under DDP.
    """
    attributes = vars(module)
    instance_forward = attributes.get("forward")

    def forward_once() -> Any:
        if instance_forward is None:
            del attributes["forward"]
        else:
            attributes["forward"] = instance_forward
        return function()

    attributes["forward"] = forward_once


def _compress(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Reduces a bucket in bf16. Under its own name, torch allows that hook with NCCL alone."""
    return bf16_compress_hook(group, bucket)
