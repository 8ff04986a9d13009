"""A pretend GPU, on which the product takes the branches that it takes on CUDA.

Its tensors are ordinary `torch.Tensor`s on the device `pretend:0`, whose memory is the host's and whose kernels are
the CPU's. Like CUDA, it has its own random generator and limited memory, and refuses to mix with CPU tensors.

    run = pretend.machine(app, memory=2**20).train(*arguments(), "trainer.devices=2")
    assert not pretend.events(app, "sync", step=3)

    memory.py       allocating, pinning, and copies that arrive late
    kernels.py      every other operation, autocast, and the guard against mix-ups
    collectives.py  the backend that stands for NCCL
    backend.py      `torch.pretend`, and the registration with torch
    product.py      puts it in CUDA's place in the product
    settings.py     what kind of machine is pretended
    log.py          the record of host syncs, copies and pinning

Registering cannot be undone, so all of it happens in the processes that these functions start.
"""

import copy
import functools
import importlib
import json

import pytest
import torch

needed = pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch cannot have a device in Python")


def machine(app, **settings):
    """Returns the app as it is on a machine with pretend GPUs. `settings` are those of `settings.Settings`."""
    with_gpus = copy.copy(app)
    with_gpus.start = functools.partial(start, app, **settings)
    return with_gpus


def start(app, *arguments, env=None, cwd=None, **settings):
    return app.call(_command_line, list(map(str, arguments)), settings, env=env, cwd=cwd)


def run(app, *arguments, expect=0, **options):
    return start(app, *arguments, **options).wait(expect)


def train(app, *arguments, into="run", **options):
    """As `app.train`. It uses one GPU, unless the arguments say otherwise."""
    said = run(app, "trainer.devices=1", *arguments, f"run_dir={into}", **options).text
    folder = app[into]
    folder.said = said
    return folder


def call(app, function, *arguments, **settings):
    """Calls an importable function in a process that has the device. It fails if that raises."""
    return start_call(app, function, *arguments, **settings).wait()


def start_call(app, function, *arguments, **settings):
    return app.call(_function, function, arguments, settings)


def events(app, kind, **fields):
    """Returns the events of all runs in the app's folder that are of this kind and have these fields. See `log`."""
    lines = [line for path in sorted(app.cwd.glob("pretend.*.jsonl")) for line in path.read_text().splitlines()]
    wanted = {"kind": kind, **fields}
    return [event for event in map(json.loads, lines) if wanted.items() <= event.items()]


def _command_line(arguments, settings):
    from trainer_app.__main__ import run

    importlib.import_module("tests.pretend.product").install(settings)
    return run(arguments)


def _function(function, arguments, settings):
    importlib.import_module("tests.pretend.product").install(settings)
    function(*arguments)
