"""Takes a batch apart into a net's arguments and the target."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer_app.errors import Refused

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The `args` and the `kwargs` for a call of the net."""


class Unpacker:
    """Finds the inputs and the target in a batch, with the help of the net's signature.

    A tuple or a list is `(*inputs, target)`. A dict or a dataclass has the target under
    `target_key`. Its inputs are those under `input_keys`, in that order, or else all the others.

    Attributes:
        names: The names of the parameters of the net's `forward`, without `*args` and `**kwargs`.
        required: How many of those have no default.
        takes_any_name: Whether it has `**kwargs`.
    """

    def __init__(self, net: nn.Module, input_keys: list[str] | None, target_key: str) -> None:
        is_list_of_keys = isinstance(input_keys, list | tuple) and len(input_keys) > 0
        if input_keys is not None and not is_list_of_keys:
            raise Refused(
                f"model.input_keys={input_keys!r} must be null or a list of keys, such as [image]."
            )
        self.input_keys = input_keys
        self.target_key = target_key
        self.names: set[str] = set()
        self.required = 0
        self.takes_any_name = False
        for parameter in inspect.signature(net.forward).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any_name = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                self.names.add(parameter.name)
                if parameter.default is parameter.empty:
                    self.required += 1

    def labelled(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """Returns the net's `args` and `kwargs`, and the target, which the batch must have."""
        batch = _dataclass_to_dict(batch)
        if isinstance(batch, Mapping):
            _check_keys("model.target_key", [self.target_key], batch)
            args, kwargs = self._from_mapping(batch)
            return args, kwargs, batch[self.target_key]
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise Refused(
                f"A batch is a {type(batch).__name__} with no target.\n"
                "This model needs samples that are (input, target), (input, ..., target) or dicts."
            )
        args, kwargs = self._from_sequence(tuple(batch[:-1]))
        return args, kwargs, batch[-1]

    def unlabelled(self, batch: Any) -> Arguments:
        """Returns the net's `args` and `kwargs`, from a batch that may or may not have a target."""
        batch = _dataclass_to_dict(batch)
        if isinstance(batch, Mapping):
            return self._from_mapping(batch)
        if not isinstance(batch, list | tuple):
            return (batch,), {}
        if self._ends_with_target(batch):
            batch = batch[:-1]
        return self._from_sequence(tuple(batch))

    def _ends_with_target(self, batch: list[Any] | tuple[Any, ...]) -> bool:
        if len(batch) == 2 and self._holds_all_inputs(batch[0]):
            return True
        return len(batch) > max(1, self.required)

    def _holds_all_inputs(self, element: Any) -> bool:
        """Returns whether one element of a batch is a container of the net's several inputs."""
        return self.required > 1 and isinstance(element, Mapping | list | tuple)

    def _from_sequence(self, inputs: tuple[Any, ...]) -> Arguments:
        if len(inputs) != 1 or not self._holds_all_inputs(inputs[0]):
            return inputs, {}
        container = inputs[0]
        if isinstance(container, Mapping):
            return self._from_mapping(container)
        return tuple(container), {}

    def _from_mapping(self, batch: Mapping[str, Any]) -> Arguments:
        if self.input_keys is not None:
            _check_keys("model.input_keys", self.input_keys, batch)
            return tuple(batch[key] for key in self.input_keys), {}
        inputs = {key: value for key, value in batch.items() if key != self.target_key}
        if self.takes_any_name or inputs.keys() <= self.names:
            return (), inputs
        if len(inputs) == 1:  # A single input is passed by position, whatever its name.
            return tuple(inputs.values()), {}
        raise Refused(
            f"A batch has the inputs {list(inputs)}, "
            f"but model.net's forward takes {sorted(self.names)}.\n"
            "List the keys to pass, in order, as model.input_keys=[KEY,...]."
        )


def _dataclass_to_dict(batch: Any) -> Any:
    """Returns a dataclass's fields without copying them, and any other batch as it is."""
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return batch


def _check_keys(setting: str, keys: list[str], batch: Mapping[str, Any]) -> None:
    for key in keys:
        if key not in batch:
            raise Refused(
                f"{setting} names {key!r}, but a batch has the keys {list(batch)}.\n"
                "Choose among those."
            )
