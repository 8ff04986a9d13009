"""Starts loader workers and trials as fresh interpreters, where the rank cannot be forked.

Multiprocessing's own spawn would run the main script again, and takes neither a lambda nor a class
from a notebook. Here the data travels by cloudpickle, and the worker finds what a fork would have
left it: the rank's number, the Trainer's counters and torch's default dtype.
"""

import io
import multiprocessing
import pickle
import sys
import threading
import warnings
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from trainer_app.compat.torch import pretend_process_group
from trainer_app.errors import Failed
from trainer_app.protocol import forking, pickling

_SHARED_FROM_BYTES = 2**20
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
# What belongs to the rank itself. A data module leads to all of it, through the methods we replace.
_STAYS_IN_THE_RANK = ("trainer_app.training.", "trainer_app.distributed.", "trainer_app.launch.")
_TRAINER_VALUES = (
    "current_epoch",
    "global_step",
    "max_epochs",
    "max_steps",
    "global_rank",
    "local_rank",
    "node_rank",
    "world_size",
    "num_nodes",
    "num_devices",
    "is_global_zero",
    "training",
    "validating",
    "sanity_checking",
    "testing",
    "predicting",
)


def worker_context() -> Any:
    """Returns the multiprocessing context in which to start a loader's workers."""
    if forking.is_allowed():
        return multiprocessing.get_context("fork")
    resource_tracker.ensure_running()  # later, it would unblock the signals that workers start with
    return _Context()


class _Process(SpawnProcess):
    def __init__(self, target: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__(target=_call, args=(_Packed(target, args),))

    def start(self) -> None:
        main_module = sys.modules["__main__"]
        start_method = multiprocessing.get_start_method(allow_none=True)
        sys.modules["__main__"] = _without_its_file(main_module)
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main_module
            multiprocessing.set_start_method(start_method, force=True)  # a start fixes the default


class _Context(SpawnContext):
    Process = _Process


def _without_its_file(main_module: ModuleType) -> ModuleType:
    """Returns a main module with the same names, which multiprocessing cannot run again."""
    module = ModuleType("__main__")
    vars(module).update(vars(main_module), __spec__=None, __file__=None)
    return module


class _Packed:
    """Is pickled late, because multiprocessing lets its queues be pickled only during a start."""

    def __init__(self, target: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._call = (target, args)

    def __reduce__(self) -> tuple[Any, ...]:
        place = None
        if dist.is_initialized():
            place = (dist.get_rank(), dist.get_world_size())
        file = io.BytesIO()
        _WorkerPickler(file).dump(self._call)
        return tuple, ((file.getvalue(), place, torch.get_default_dtype()),)


def _call(packed: tuple[bytes, tuple[int, int] | None, torch.dtype]) -> None:
    content, place, dtype = packed
    torch.set_default_dtype(dtype)
    if place:
        pretend_process_group(*place)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the rank has shown what importing these warns of
        target, args = pickle.loads(content)
    target(*args)


class _WorkerPickler(pickling.Pickler):
    """Leaves behind what cannot travel, since loading the data may never use it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self._process_reducers = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, value: Any) -> Any:
        # These are late, so that a worker which does not need Lightning starts sooner.
        import pytorch_lightning as pl

        from trainer_app.compat.lightning_patches import reduce_with_trainer

        kind = type(value)
        is_code = isinstance(value, type | FunctionType)
        origin = value.__module__ if is_code else kind.__module__
        if not isinstance(value, type) and str(origin).startswith(_STAYS_IN_THE_RANK):
            return _Absent, (kind.__name__,)
        if is_code or isinstance(value, ModuleType):
            return super().reducer_override(value)
        if isinstance(value, pl.Trainer):
            return SimpleNamespace, (), {name: getattr(value, name) for name in _TRAINER_VALUES}
        if isinstance(value, pl.LightningModule):
            return reduce_with_trainer(value)
        try:
            return self._reduce(value)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
            return _Absent, (kind.__name__,)

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind in _LOCKS:
            return _LOCKS[kind], ()
        if kind is io.BufferedReader and isinstance(value.name, str):
            return _reopen, (value.name, value.tell())
        if kind in self.dispatch_table:
            return self.dispatch_table[kind](value)
        if kind in self._process_reducers and not _is_cheaper_to_copy(value):
            return self._process_reducers[kind](value)
        return value.__reduce_ex__(4)


def _reopen(path: str, offset: int) -> io.BufferedReader:
    file = open(path, "rb")  # noqa: SIM115
    file.seek(offset)
    return file


def _is_cheaper_to_copy(value: Any) -> bool:
    """Shared memory takes a descriptor for each tensor, so it is kept for the large ones."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return True
        value = value.untyped_storage()
    elif isinstance(value, torch.TypedStorage):
        return True  # it comes from a tensor that is being copied
    if not isinstance(value, torch.UntypedStorage):
        return False
    return value.nbytes() < _SHARED_FROM_BYTES and not value.is_shared()


class NotSent(Failed):
    """Loading the data needs an object that stayed in the rank."""


class _Absent:
    """Stands in a worker for an object that could not be sent there."""

    __slots__ = ("_kind",)

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotSent(
            f"loading the data needs a {self._kind}, which cannot be sent to a spawned worker.\n"
            "Set data.num_workers=0, or create that object where it is first used."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._fail()

    __call__ = __enter__ = __exit__ = __iter__ = __next__ = __getitem__ = __len__ = _fail
