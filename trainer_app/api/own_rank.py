"""Lends the caller's process and its very objects to a job's only rank."""

import gc
import importlib
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

from trainer_app import given
from trainer_app.api import caller_state, weights
from trainer_app.api.objects import GivenObjects
from trainer_app.api.snapshot import Snapshot
from trainer_app.api.targets import targets_in
from trainer_app.compat.lightning_twins import twins_in_place
from trainer_app.config.schema import Config
from trainer_app.errors import Failed
from trainer_app.launch.ranks import in_process
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.protocol.messages import FindMicrobatchTask, TrainTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.protocol.signals import Interrupted


class OwnRank:
    """A context in which the job's rank runs in this process, as often as it is started.

    A start after a failed one finds the objects as they were given. Unless training ends well,
    they are left so too.

    Attributes:
        exception: What the last start raised, unless that was one of our own messages.
        has_trained: Whether the model holds the run's weights.
    """

    def __init__(self, config: Config, objects: GivenObjects) -> None:
        self.exception: BaseException | None = None
        self.has_trained = False
        self._config = config
        self._objects = objects
        self._stack = ExitStack()
        self._as_given: Snapshot | None = None
        self._must_reset = False

    def __enter__(self) -> "OwnRank":
        self._stack.enter_context(given.offered(self._objects.by_key))
        self._stack.callback(in_process.host.reset, in_process.host.set(self._host))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        if self._must_reset and self._as_given:
            self._as_given.restore()

    def _host(self, entry: EntryFunction, rank: Rank, task: Any) -> Outcome:
        self._prepare_objects()
        trains = isinstance(task, TrainTask)
        self._must_reset = trains or isinstance(task, FindMicrobatchTask)
        with ExitStack() as stack:
            if not self._must_reset and self._objects.model is not None:
                stack.enter_context(weights.preserved(self._objects.model))
            with caller_state.lasting(rank.config.launcher.env):
                _import_users_modules(rank.config)
            stack.enter_context(caller_state.preserved_around_rank())
            stack.enter_context(_detached_afterwards(self._objects))
            stack.enter_context(twins_in_place(self._objects.by_key.values()))
            try:
                outcome = entry(rank, task)
            except BaseException as error:
                if not isinstance(error, Failed | Interrupted):
                    self.exception = error
                raise
        if trains and rank.begun and not outcome.error:
            self.has_trained = True
            self._must_reset = False
        return outcome

    def _prepare_objects(self) -> None:
        """Notes the objects' state before the first start, and brings it back after a failure."""
        if self._as_given is None:
            self._as_given = Snapshot(self._objects.by_key.values())
        elif self._must_reset:
            self._as_given.restore()
            if self.exception:  # its frames hold the memory that may just have run out
                traceback.clear_frames(self.exception.__traceback__)
            self.exception = None
            gc.collect()


def _import_users_modules(config: Config) -> None:
    """Imports what the config names, as the caller would.

    In the rank, `lightning.pytorch` is an alias, and the modules would keep that afterwards. The
    rank itself reports whatever does not import.
    """
    for path in [*config.imports, *targets_in(config)]:
        names = path.split(".")
        with suppress(Exception):
            for depth in range(len(names)):
                importlib.import_module(".".join(names[: depth + 1]))


@contextmanager
def _detached_afterwards(objects: GivenObjects) -> Iterator[None]:
    """Takes off the objects what ties them to the rank's Trainer, and undoes `freeze`."""
    owners = [objects.by_key[key] for key in ("model", "data.module") if key in objects.by_key]
    attributes = [set(vars(owner)) for owner in owners]
    trainable = []
    if objects.model is not None:
        trainable = [each for each in objects.model.parameters() if each.requires_grad]
    try:
        yield
    finally:
        for owner, earlier_names in zip(owners, attributes, strict=True):
            owner.trainer = None
            for name in vars(owner).keys() - earlier_names:
                if isinstance(getattr(type(owner), name, None), FunctionType):
                    delattr(owner, name)  # a method that the rank has compiled
        for callback in objects.callbacks:
            vars(callback).pop("log", None)
            vars(callback).pop("log_dict", None)
        for parameter in trainable:
            parameter.requires_grad = True
