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
        def compile(function, mode, dynamic):
            toy.record("options", torch._inductor.list_mode_options(mode))
            return function

        mock.patch.object(torch, "compile", compile).start()


class RoundingByGraph(toy.Net):
    """Its compiler needs no C++. As with Inductor, a graph for any shape rounds differently."""

    def setup(self, stage):
        def backend(graph, inputs):
            is_general = any(isinstance(each, torch.SymInt) for each in inputs)
            return lambda *values: [output * (1 + 1e-9 * is_general) for output in graph(*values)]

        def compile(function, mode, torchs_compile=torch.compile, **options):
            return torchs_compile(function, backend=backend, **options)

        mock.patch.object(torch, "compile", compile).start()

    def training_step(self, batch, batch_idx):
        return toy.mean_loss(self.net, batch)


class ScoringAsOverNccl(toy.Net):
    """Over Gloo, Lightning keeps out of inference mode whatever it is told."""

    def setup(self, stage):
        mock.patch("pytorch_lightning.loops.utilities._distributed_is_initialized", return_value=False).start()

    def validation_step(self, batch, batch_idx):
        toy.record("inference", torch.is_inference_mode_enabled())
        super().validation_step(batch, batch_idx)
