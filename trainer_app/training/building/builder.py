"""The way in: contexts for the code that builds the model, and what is known afterwards."""

import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer_app.compat import building as compat
from trainer_app.phrases import listed
from trainer_app.training.building.origins import Origins, is_plain
from trainer_app.training.building.pager import LEAST_BYTES, Pager
from trainer_app.training.building.skipping import SkippingWatcher
from trainer_app.training.building.spill_file import SpillFile
from trainer_app.training.building.watcher import Watcher
from trainer_app.training.building.working_set import WorkingSet
from trainer_app.training.checkpoint.pieces import is_of_a_file

# Without it, Transformers converts all of a model's weights at once, in other threads.
_LOAD_ONE_BY_ONE = "HF_DEACTIVATE_ASYNC_LOAD"
_WORTH_A_WARNING = 64 * 2**20  # bytes


class Builder:
    """Keeps the weights that are made inside `watching` out of memory, until it is closed.

    Without `computes_weights`, large parameters are left blank, for a caller that replaces them.
    """

    def __init__(self, file: SpillFile, computes_weights: bool = True) -> None:
        self._origins = Origins()
        self._pager = Pager(file, _warn_of_full_disk, is_on=sys.platform == "linux")
        self._working_set = WorkingSet(self._pager, self._origins)
        watcher_class = Watcher if computes_weights else SkippingWatcher
        self._watcher = watcher_class(self._pager, self._origins, self._working_set)
        self._thread = threading.current_thread()
        self._is_watching = False
        self._is_closed = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Returns a context for code that makes, changes or copies layers."""
        if self._is_closed or self._is_watching:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(register_module_parameter_registration_hook(self._on_parameter))
            stack.enter_context(compat.loaded_storages_passed_to(self._on_loaded))
            stack.enter_context(compat.storages_cloned_by(self._clone_storage))
            if isinstance(self._watcher, SkippingWatcher):
                stack.enter_context(self._watcher.initializers_skipped())
            if _LOAD_ONE_BY_ONE not in os.environ:
                os.environ[_LOAD_ONE_BY_ONE] = "1"
                stack.callback(os.environ.pop, _LOAD_ONE_BY_ONE, None)
            stack.enter_context(self._watcher)
            stack.callback(setattr, self, "_is_watching", False)
            self._is_watching = True
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Returns a context for code that prepares data, which is neither paged nor slowed."""
        if not self._is_watching:
            yield
            return
        self._is_watching = False
        try:
            with compat.unwatched():
                yield
        finally:
            self._is_watching = True

    def note_parameters(self, module: nn.Module) -> None:
        """Takes note of the module's parameters, also of those that were unpickled or copied."""
        for parameter in filter(is_plain, module.parameters()):
            self._origins.note(parameter)

    def originals_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Returns the parameters of which the tensor is an alias or a copy."""
        if not is_plain(tensor):
            return []
        return self._origins.originals_of(tensor)

    def finish(self, model: nn.Module, may_warn: bool) -> None:
        """Pages out what is still in memory, and warns if much of the model cannot be."""
        self.note_parameters(model)
        self._working_set.clear()
        if not may_warn or not self._pager.has_room:
            return
        in_memory = {name: each for name, each in model.named_parameters() if self._stays(each)}
        size = sum(parameter.nbytes for parameter in in_memory.values())
        if size > _WORTH_A_WARNING:
            warnings.warn(
                f"each rank has held {size / 2**20:,.0f} MB of the model while it started: "
                f"{listed(list(in_memory), 2)}.\nTo avoid that, build layers on the CPU, and give "
                "each parameter memory that no NumPy array or other tensor shares.",
                stacklevel=1,
            )

    def _stays(self, parameter: torch.Tensor) -> bool:
        if parameter.nbytes < LEAST_BYTES:
            return False
        return not is_plain(parameter) or not is_of_a_file(parameter.data_ptr())

    def free_unused(self) -> None:
        """Frees the space in the file of the tensors that are gone."""
        self._pager.free_unused_extents()

    def close(self) -> None:
        """Stops for good. Every tensor keeps its values."""
        if not self._is_closed:
            self._is_closed = True
            self._pager.close()

    @property
    def _is_in_charge(self) -> bool:
        """The hooks below are the whole process's, and a loader's workers inherit them."""
        is_own_thread = threading.current_thread() is self._thread
        return self._is_watching and is_own_thread and self._pager.is_in_own_process

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if self._is_in_charge and parameter is not None:
            with compat.unwatched():
                self._watcher.on_parameter(parameter)

    def _on_loaded(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if not self._is_in_charge:
            return storage
        with compat.unwatched():
            return self._watcher.on_loaded(storage)

    def _clone_storage(self, storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
        if not self._is_in_charge:
            return None
        return self._watcher.clone_storage(storage)


def _warn_of_full_disk(error: OSError) -> None:
    warnings.warn(
        f"the initial weights cannot wait in {tempfile.gettempdir()} ({error.strerror}), so each "
        "rank holds them in memory while it starts.\n"
        "Set TMPDIR to a local folder with room for twice the model.",
        stacklevel=1,
    )
