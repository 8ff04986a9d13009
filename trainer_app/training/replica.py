"""The module as one of DDP's replicas."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from trainer_app.config.schema import TrainerConfig
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed, Refused
from trainer_app.training.private import ignored_by_ddp
from trainer_app.training.weighting import nothing

_UNUSED = "Set trainer.find_unused_parameters=true, or list them in freeze."


def _compress(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Under its own name, torch allows this hook with NCCL alone, though Gloo has bf16 too."""
    return bf16_compress_hook(group, bucket)


class Replica:
    """One rank alone has no DDP. `reducing` is called once this rank has computed all of its gradients."""

    def __init__(
        self,
        module: pl.LightningModule,
        config: TrainerConfig,
        group: Group,
        reducing: Callable[[], None],
    ) -> None:
        self.module, self.config, self.group, self._reducing = module, config, group, reducing
        self.ddp: DistributedDataParallel | None = None
        self._parameters = list(module.parameters())
        self._trainable: list[bool] = []
        self.shares_statistics = group.world_size > 1 and any(
            isinstance(m, torch.nn.SyncBatchNorm) for m in module.modules()
        )

    def is_stale(self) -> bool:
        """DDP reduces what was trainable when it was built, so a hook that unfreezes parameters needs a new one."""
        return self.ddp is not None and self._trainable != [
            each.requires_grad for each in self._parameters
        ]

    def wrap(self) -> torch.nn.Module:
        """Let go of what the last call returned first."""
        module, config = self.module, self.config
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        if not trained:
            raise Refused(
                "the model has no parameter to train.\nCheck freeze and the model's requires_grad."
            )
        if self.group.world_size == 1:
            return module
        if self.ddp:
            self.ddp = None
            gc.collect()  # its hooks go with it
        automatic = module.automatic_optimization
        self.ddp = DistributedDataParallel(
            module,
            device_ids=None,  # with them, DDP would move its arguments, and fail on finding none
            find_unused_parameters=config.find_unused_parameters or not automatic,
            bucket_cap_mb=config.bucket_cap_mb,
            gradient_as_bucket_view=automatic,
        )
        if config.compress_gradients:
            self.ddp.register_comm_hook(None, _compress)
        trained[0].register_post_accumulate_grad_hook(
            lambda _: self._reducing()
        )  # the first one's comes last
        if not self.ddp.find_unused_parameters and not any(
            getattr(each, "sparse", False) is True for each in module.modules()
        ):
            # DDP regroups its buckets after its first backward pass, which changes the order of its sums. Get that
            # over with, or the first step after a resume would round differently from the same step in one go.
            self.forward(lambda: nothing(trained), reduce=True, step=0).backward()
            module.zero_grad()
        return self.ddp

    def forward(self, function: Callable[[], Any], reduce: bool, step: int) -> Any:
        """Runs `function` as DDP's forward pass. With `reduce`, the backward pass after it averages the gradients."""
        if self.ddp is None:
            return function()
        attributes = vars(self.module)
        own = attributes.pop("forward", None)

        def once() -> Any:
            del attributes["forward"]
            attributes.update({} if own is None else {"forward": own})
            return function()

        attributes["forward"] = once
        try:
            with nullcontext() if reduce else self.ddp.no_sync():
                return self.ddp()
        except RuntimeError as error:
            if "Expected to have finished reduction" in str(error):
                raise Failed(
                    f"some parameters got no gradient in step {step - 1}.\n{_UNUSED}"
                ) from None
            raise

    def stand_in(self, loss: torch.Tensor | None, left_out: bool) -> torch.Tensor | None:
        """For the loss of a microbatch that is left out: a mean over nothing is NaN, and so would its gradient be."""
        others_wait = (
            self.shares_statistics and self.group.max([not left_out], "tag")[0]
        )  # in SyncBatchNorm's backward pass
        if not left_out:
            return None
        if not others_wait:
            return nothing(
                [parameter for parameter in self.module.parameters() if parameter.requires_grad]
            )
        if loss is None or not loss.isfinite():
            raise Failed(
                "with trainer.sync_batchnorm, a rank cannot skip a backward pass that the others run.\n"
                "Where a microbatch has nothing to learn from, return a finite loss of the network's, and the weight 0."
            )
        return loss * 0

    def check_gradients(self) -> None:
        """Names the parameters that DDP would wait for in vain."""
        if self.ddp and not self.ddp.find_unused_parameters:
            lacking = [
                name
                for name, p in self.module.named_parameters()
                if p.requires_grad and p.grad is None
            ]
            unused = [name for name in lacking if name not in ignored_by_ddp(self.module)]
            if unused:
                raise Failed(
                    f"{len(unused)} parameters got no gradient, such as {', '.join(unused[:5])}.\n{_UNUSED}"
                )
