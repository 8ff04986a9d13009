"""Puts the pretend device in the place of each kind of GPU that the product knows."""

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
    return 0 if trainer.accelerator == "cpu" else settings.gpus


def _note_heartbeat(rank, *args, init=Rank.__init__, **kwargs):
    init(rank, *args, **kwargs)
    log.heartbeat = rank.heartbeat


def install(chosen_settings):
    """Call it in the agent. The ranks that it forks inherit everything."""
    settings.__init__(**chosen_settings)
    backend.install()
    for kind, real in device.ACCELERATORS.items():
        device.ACCELERATORS[kind] = _in_place_of(real)
    hardware.usable_gpus = _usable_gpus
    Rank.__init__ = _note_heartbeat
