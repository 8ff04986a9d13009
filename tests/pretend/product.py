"""Puts the pretend device in the place of a kind of GPU that the product knows."""

import torch.distributed as dist

from tests.pretend import backend, collectives, log
from tests.pretend.settings import NAME, settings
from trainer_app.distributed import device
from trainer_app.launch import hardware
from trainer_app.protocol.rank import Rank


def _in_place_of(real):
    class Pretend(real):
        type = NAME

        def __init__(self, index):
            super().__init__(0)
            if self.backend:
                self.backend = collectives.BACKEND

    return Pretend


def _usable_gpus(trainer):
    is_wanted = trainer.accelerator != "cpu" and hardware.gpu_kind(trainer) == settings.kind
    return settings.gpus if is_wanted else 0


def _note_heartbeat(rank, *args, init=Rank.__init__, **kwargs):
    init(rank, *args, **kwargs)
    log.heartbeat = rank.heartbeat


def install(chosen_settings):
    """Call it in the agent. The ranks that it forks inherit everything."""
    settings.__init__(**chosen_settings)
    backend.install()
    device.ACCELERATORS[settings.kind] = _in_place_of(device.ACCELERATORS[settings.kind])
    dist.distributed_c10d._XCCL_AVAILABLE = settings.has_backend
    hardware.usable_gpus = _usable_gpus
    Rank.__init__ = _note_heartbeat
