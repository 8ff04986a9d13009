"""Taking a batch apart into a net's arguments and the target."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer_app.errors import Refused

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Unpacker:
    """A tuple is `(*inputs, target)`. A dict or dataclass has the target under `target_key`, and inputs beside it."""

    def __init__(self, net: nn.Module, input_keys: list[str] | None, target_key: str) -> None:
        if input_keys is not None and not (isinstance(input_keys, list | tuple) and input_keys):
            raise Refused(
                f"model.input_keys={input_keys!r} must be null or a list of keys, such as [image]."
            )
        self.input_keys, self.target_key = input_keys, target_key
        parameters = inspect.signature(net.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = {p.name for p in named}
        self.required = sum(p.default is p.empty for p in named)
        self.takes_any_name = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def labelled(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        batch = _plain(batch)
        if isinstance(batch, Mapping):
            _check_keys("model.target_key", [self.target_key], batch)
            return *self._from_mapping(batch), batch[self.target_key]
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise Refused(
                f"A batch is a {type(batch).__name__} with no target.\n"
                "This model needs samples that are (input, target), (input, ..., target) or dicts."
            )
        return *self._from_sequence(tuple(batch[:-1])), batch[-1]

    def unlabelled(self, batch: Any) -> Arguments:
        """The inputs of a batch that may or may not have a target."""
        batch = _plain(batch)
        if isinstance(batch, Mapping):
            return self._from_mapping(batch)
        if not isinstance(batch, list | tuple):
            return (batch,), {}
        has_target = len(batch) > max(1, self.required) or (
            len(batch) == 2 and self._is_bundle(batch[0])
        )
        return self._from_sequence(tuple(batch[:-1] if has_target else batch))

    def _is_bundle(self, value: Any) -> bool:
        """Whether one element of a tuple holds all of the net's several inputs."""
        return self.required > 1 and isinstance(value, Mapping | list | tuple)

    def _from_sequence(self, inputs: tuple[Any, ...]) -> Arguments:
        if len(inputs) == 1 and self._is_bundle(inputs[0]):
            return (
                self._from_mapping(inputs[0])
                if isinstance(inputs[0], Mapping)
                else (tuple(inputs[0]), {})
            )
        return inputs, {}

    def _from_mapping(self, batch: Mapping[str, Any]) -> Arguments:
        if self.input_keys is not None:
            _check_keys("model.input_keys", self.input_keys, batch)
            return tuple(batch[key] for key in self.input_keys), {}
        inputs = {key: value for key, value in batch.items() if key != self.target_key}
        if self.takes_any_name or inputs.keys() <= self.names:
            return (), inputs
        if len(inputs) == 1:
            return tuple(inputs.values()), {}
        raise Refused(
            f"A batch has the inputs {list(inputs)}, but model.net's forward takes {sorted(self.names)}.\n"
            "List the keys to pass, in order, as model.input_keys=[KEY,...]."
        )


def _plain(batch: Any) -> Any:
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return batch


def _check_keys(setting: str, keys: list[str], batch: Mapping[str, Any]) -> None:
    for key in keys:
        if key not in batch:
            raise Refused(
                f"{setting} names {key!r}, but a batch has the keys {list(batch)}.\nChoose among those."
            )
