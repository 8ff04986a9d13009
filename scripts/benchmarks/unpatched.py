"""The benchmark's module, each time without one of the things that exist only to save time."""

import os

import psutil
import torch
import torch.distributed as dist
from module import Net

from trainer_app.compat.torch import make_gloo_threads_yield
from trainer_app.distributed.scalar_all_reduce import ScalarAllReduce


class OrdinaryGlooThreads(Net):
    """Schedules Gloo's socket threads like any other."""

    def on_train_start(self) -> None:
        for thread in psutil.Process().threads():
            os.sched_setscheduler(thread.id, os.SCHED_OTHER, os.sched_param(0))


class NumbersOverGloo(Net):
    """Reduces the step's few numbers through Gloo, and not over our own sockets."""

    def on_train_start(self) -> None:
        group = dist.new_group(backend="gloo")
        make_gloo_threads_yield()

        def reduce(_, numbers, combine, tag):
            tensor = torch.tensor(numbers, dtype=torch.float64)
            operation = dist.ReduceOp.MAX if combine is max else dist.ReduceOp.SUM
            dist.all_reduce(tensor, operation, group)
            return tensor.tolist()

        ScalarAllReduce.reduce = reduce
