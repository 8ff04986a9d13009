"""Puts back what a run changes in the process that has called it."""

import os
import signal
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

from trainer_app.compat.hydra_state import hydra_set_aside
from trainer_app.compat.patching import replaced
from trainer_app.compat.torch import loaders_workers_set_aside, worker_watch_undone
from trainer_app.config import secrets
from trainer_app.data import loading, seeds
from trainer_app.distributed.device import ACCELERATORS

# What the current call puts back when it ends.
_environment: dict[str, str] = {}
_import_path: list[str] = []


@contextmanager
def preserved() -> Iterator[None]:
    """Surrounds a whole call."""
    _environment.clear()
    _environment.update(os.environ)
    _import_path[:] = sys.path
    with ExitStack() as stack:
        stack.callback(_restore_environment, _environment)
        stack.enter_context(replaced(sys, "argv", sys.argv[:1] or [""]))
        stack.callback(sys.path.__setitem__, slice(None), _import_path)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(hydra_set_aside())
        stack.enter_context(seeds.preserved())
        stack.enter_context(loaders_workers_set_aside())
        yield


@contextmanager
def lasting(job_variables: Collection[str]) -> Iterator[None]:
    """Lets the variables and import paths that the block sets outlast the call.

    It is for importing the user's modules, which the next call would not run again.
    `job_variables` are those of launcher.env.
    """
    environment = dict(os.environ)
    import_path = list(sys.path)
    yield
    for name, value in os.environ.items():
        # A module's secrets are here already, if resolving the config has needed them.
        is_modules_secret = secrets.looks_secret(name) and name not in job_variables
        if is_modules_secret or environment.get(name) != value:
            _environment[name] = value
    added = [path for path in sys.path if sys.path.count(path) > import_path.count(path)]
    if added:
        kept = [path for path in sys.path if path in _import_path or path in added]
        _import_path[:] = dict.fromkeys(kept)


@contextmanager
def preserved_around_rank() -> Iterator[None]:
    """Surrounds one start of a rank in this process. It leaves no group and no worker behind."""
    with ExitStack() as stack:
        stack.enter_context(_torch_settings_preserved())
        stack.enter_context(replaced(sys, "excepthook", sys.excepthook))  # a group wraps it
        stack.enter_context(replaced(rank_zero_only, "rank", 0))
        stack.enter_context(worker_watch_undone())
        stack.callback(_leave_process_group)
        stack.callback(loading.stop_all_workers)
        yield


@contextmanager
def _torch_settings_preserved() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        cudnn = torch.backends.cudnn
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", *ACCELERATORS)):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()))
        stack.enter_context(_matmul_precision_preserved())
        for gpus in torch.cuda, torch.xpu:
            if gpus.is_initialized():
                stack.callback(gpus.set_device, gpus.current_device())
                stack.callback(gpus.set_rng_state_all, gpus.get_rng_state_all())
        if torch.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


@contextmanager
def _matmul_precision_preserved() -> Iterator[None]:
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller has set it for each backend, which torch cannot sum up
        precision = None
    try:
        yield
    finally:
        if precision and torch.get_float32_matmul_precision() != precision:
            torch.set_float32_matmul_precision(precision)


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _restore_environment(previous: dict[str, str]) -> None:
    for name in os.environ.keys() - previous.keys():
        del os.environ[name]
    os.environ.update(previous)
