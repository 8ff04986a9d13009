"""The dict in which a mapping of the config reaches the user's code."""

import copy
from collections import OrderedDict
from typing import Any

import yaml


class AttributeDict(dict[Any, Any]):
    """A dict whose entries are attributes too, so that both `cfg["lr"]` and `cfg.lr` work."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            keys = ", ".join(map(str, self))
            raise AttributeError(f"the config's mapping has no key {name}, only: {keys}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)  # raises for a missing key
        del self[name]

    def copy(self) -> "AttributeDict":
        """Returns a shallow copy."""
        return AttributeDict(self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "AttributeDict":
        return AttributeDict(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an OrderedDict that has the entries as attributes too.

        That opens with `torch.load(weights_only=True)`, and where this package is not installed.
        """
        attributes = {
            name: value
            for name, value in self.items()
            if isinstance(name, str) and not hasattr(OrderedDict, name)
        }
        return OrderedDict, (), attributes or None, None, iter(self.items())


for _dumper in yaml.Dumper, yaml.SafeDumper:
    _dumper.add_representer(AttributeDict, yaml.SafeDumper.represent_dict)
