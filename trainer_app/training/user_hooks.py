"""Knows which hooks the user's module and callbacks have.

Several things are done only where a hook could notice the difference, because they cost time.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType, FunctionType

import pytorch_lightning as pl
from pytorch_lightning import callbacks as shipped
from pytorch_lightning.utilities.model_helpers import is_overridden

# Lightning's own callbacks that read neither a step's batch nor the values that it logged.
IGNORES_STEP_OUTPUT = (
    shipped.ProgressBar,
    shipped.WeightAveraging,
    shipped.DeviceStatsMonitor,
    shipped.Timer,
    shipped.ModelCheckpoint,
)
_LEAVES_DATA_ALONE = (*IGNORES_STEP_OUTPUT, shipped.EarlyStopping, shipped.LearningRateMonitor)

_NOT_THE_USERS = ("torch", "torchmetrics", "pytorch_lightning", "lightning_fabric", "trainer_app")
_TRAINERS_METRICS = frozenset({"callback_metrics", "logged_metrics", "progress_bar_metrics"})

_AFTER_BACKWARD = ("backward", "on_after_backward")
_IN_MICROBATCH = (
    "training_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    *_AFTER_BACKWARD,
)
_IN_UPDATE = (
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "lr_scheduler_step",
)
_AFTER_FORWARD = ("on_before_backward", *_AFTER_BACKWARD, *_IN_UPDATE, "on_train_batch_end")
_IN_STEP = ("on_train_batch_start", *_IN_MICROBATCH, *_IN_UPDATE, "on_train_batch_end")
_BETWEEN_EPOCHS = (
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_validation_epoch_end",
    "on_validation_end",
)


class UserHooks:
    """Ask it only inside `trainer.fit`, when the module's `configure_callbacks` has run."""

    def __init__(self, module: pl.LightningModule) -> None:
        self._module = module

    def callbacks(self) -> list[pl.Callback]:
        """Returns the Trainer's callbacks, less our own."""
        callbacks: list[pl.Callback] = self._module.trainer.callbacks  # type: ignore[attr-defined]
        return [each for each in callbacks if not type(each).__module__.startswith("trainer_app.")]

    def has(self, hook: str, ignoring: tuple[type, ...] = ()) -> bool:
        """Returns whether the module or a callback has that hook.

        The hooks that Lightning gives the classes in `ignoring` do not count. A subclass's own do.
        """
        if is_overridden(hook, self._module):
            return True
        if not hasattr(pl.Callback, hook):
            return False
        for callback in self.callbacks():
            is_ignored = isinstance(callback, ignoring) and not _users_methods(callback, hook)
            if not is_ignored and is_overridden(hook, callback, pl.Callback):
                return True
        return False

    def names_in(self, hooks: Iterable[str]) -> set[str]:
        """Returns the attributes and globals that the user's code for those hooks mentions."""
        return {name for code in self._code(hooks) for name in code.co_names}

    def attributes_set_in(self, hook: str) -> set[str]:
        """Returns the names of the attributes that the user's code for a hook assigns to."""
        names = set()
        for code in self._code([hook]):
            stores = [each for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"]
            names |= {store.argval for store in stores}
        return names

    def _code(self, hooks: Iterable[str]) -> Iterator[CodeType]:
        datamodule = self._module.trainer.datamodule  # type: ignore[attr-defined]
        owners = [self._module, *self.callbacks()]
        if datamodule is not None:
            owners.append(datamodule)
        for hook in hooks:
            for owner in owners:
                yield from _code_reached_from(owner, hook)

    @cached_property
    def reads_step_output(self) -> bool:
        """Whether an `on_train_batch_end` may look at the step's batch or its values."""
        return self.has("on_train_batch_end", ignoring=IGNORES_STEP_OUTPUT)

    @cached_property
    def reads_metrics_each_step(self) -> bool:
        """Whether `on_train_batch_end` must find the step's logged values in the Trainer."""
        return self.steers_by_metrics or self.reads_step_output

    @cached_property
    def steers_by_metrics(self) -> bool:
        """Whether a scheduler, a ModelCheckpoint or a hook reads the values of every step."""
        for scheduler in self._module.trainer.lr_scheduler_configs:
            if scheduler.reduce_on_plateau and scheduler.interval == "step":
                return True
        for callback in self.callbacks():
            if isinstance(callback, shipped.ModelCheckpoint):
                saves_inside_epochs = not callback.every_n_epochs
                if saves_inside_epochs and (callback.monitor or callback.filename):
                    return True
        return self._reads_metrics_in(_IN_STEP)

    @cached_property
    def reads_metrics_in_microbatch(self) -> bool:
        """Whether `training_step`, or a hook around its backward pass, reads logged values."""
        return self._reads_metrics_in(_IN_MICROBATCH)

    @cached_property
    def reads_metrics_in_update(self) -> bool:
        """Whether a hook reads logged values once the step's gradients are complete."""
        return self._reads_metrics_in(_IN_UPDATE)

    def _reads_metrics_in(self, hooks: Iterable[str]) -> bool:
        """Looks at the code, and not at what it does, so that all ranks get the same answer."""
        return bool(self.names_in(hooks) & _TRAINERS_METRICS)

    @cached_property
    def reads_gradients_in_backward(self) -> bool:
        """Whether a hook may look at the gradients right after a backward pass."""
        return any(map(self.has, _AFTER_BACKWARD))

    @cached_property
    def may_stop_late_in_step(self) -> bool:
        """Whether a hook may set `trainer.should_stop` after the step's last forward pass."""
        return any(map(self.has, _AFTER_FORWARD))

    @cached_property
    def has_optimizer_step(self) -> bool:
        """Whether the module has its own `optimizer_step`, which may call the closure itself."""
        return is_overridden("optimizer_step", self._module)

    def may_change_weights_in(self, hook: str) -> bool:
        """Returns whether there is such a hook. WeightAveraging saves its average anyway."""
        return self.has(hook, ignoring=(shipped.WeightAveraging, shipped.ProgressBar))

    @property
    def may_change_data(self) -> bool:
        """Whether a hook between epochs may alter a data set, unseen by workers that persist."""
        if is_overridden("configure_callbacks", self._module):
            return True
        return any(self.has(hook, ignoring=_LEAVES_DATA_ALONE) for hook in _BETWEEN_EPOCHS)


def _users_function(value: object) -> FunctionType | None:
    """Returns the function behind an attribute and its decorators, if the user has written it."""
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType):
        value = inspect.unwrap(value)
    if not isinstance(value, FunctionType):
        return None
    if str(value.__module__).partition(".")[0] in _NOT_THE_USERS:
        return None
    return value


def _users_methods(owner: object, name: str) -> list[FunctionType]:
    """Returns the user's definitions of a method: on the object, and in each of its classes."""
    values = [vars(holder).get(name) for holder in (owner, *type(owner).__mro__)]
    return list(filter(None, map(_users_function, values)))


def _code_reached_from(owner: object, method: str) -> Iterator[CodeType]:
    """Yields the code of a method, and of the other methods and global functions that it names."""
    pending = _users_methods(owner, method)
    seen = set()
    while pending:
        function = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        for code in _with_inner_code(function.__code__):
            yield code
            for name in code.co_names:
                pending += _users_methods(owner, name)
                if helper := _users_function(function.__globals__.get(name)):
                    pending.append(helper)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
