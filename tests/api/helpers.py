"""What the tests of trainer_app.run share. Each calls it in a process of its own, as a user's script would."""

import importlib
import os

import torch

from tests.project import toy

TOY = ("data.global_batch_size=12", "trainer.max_epochs=2", "trainer.precision=64-true")
_bodies = {}


def in_own_process(body):
    """Makes a test of a function without arguments. It fails if that process forks."""
    _bodies[body.__module__, body.__name__] = body

    def test(app):
        started = app.call(_run_body, body.__module__, body.__name__).wait(seconds=200)
        assert "the caller was forked" not in started.text

    return test


def _run_body(module, name):
    importlib.import_module(module)
    os.register_at_fork(before=lambda: os.write(2, b"the caller was forked"))
    _bodies[module, name]()


def fresh(cls=toy.Net, **options):
    """A model with the plain loop's first weights."""
    torch.manual_seed(0)
    return cls(**options)


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.net.parameters()])


def gap(model, plain):
    return (weights_of(model) - plain.weights).abs().max().item()
