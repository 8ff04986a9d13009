"""Modules that show on a CPU what would go wrong on GPUs alone."""

from unittest import mock

import modules
import torch
import toy


class _WatchedNorm(torch.nn.SyncBatchNorm):
    def forward(self, x):
        toy.record("sharing", self.training)  # when it trains, the real one's forward pass is a collective
        return x


class LimitedWithSharedStatistics(modules.Limited):
    def __init__(self, **options):
        super().__init__(**options)
        self.norm = _WatchedNorm(4, affine=False)

    def training_step(self, batch, batch_idx):
        self.norm(batch[0])
        return super().training_step(batch, batch_idx)


class AskingForACompiler(toy.Net):
    """Records Inductor's options for the mode that it is compiled in, and stays as it is."""

    def setup(self, stage):
        def compile(function, mode):
            toy.record("options", torch._inductor.list_mode_options(mode))
            return function

        mock.patch.object(torch, "compile", compile).start()


class ScoringAsOverNccl(toy.Net):
    """Over Gloo, Lightning keeps out of inference mode whatever it is told."""

    def setup(self, stage):
        mock.patch("pytorch_lightning.loops.utilities._distributed_is_initialized", return_value=False).start()

    def validation_step(self, batch, batch_idx):
        toy.record("inference", torch.is_inference_mode_enabled())
        super().validation_step(batch, batch_idx)
