"""Rewrites a config node, so that Hydra builds it with the arguments that users' code expects.

A plain mapping becomes an `AttributeDict`, unless a node above it sets `_convert_`. A link,
`${datamodule:NAME}`, becomes that attribute of the built data module.
"""

import operator
import re
from typing import Any

from trainer_app.config import late, resolving
from trainer_app.config.attribute_dict import AttributeDict
from trainer_app.errors import Refused

_ATTRIBUTE_DICT = f"{AttributeDict.__module__}.{AttributeDict.__name__}"
_HYDRA_KEYWORDS = ("_target_", "_partial_", "_recursive_", "_convert_")


class _Box:
    """Hides a value from OmegaConf, which would turn a tuple or a dataclass into a config."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Box":
        return self


def unbox(box: _Box) -> Any:
    """Returns the value in a box. Hydra calls this."""
    return box.value


def _boxed(value: Any) -> dict[str, Any]:
    """Returns a node that Hydra builds into this very value."""
    return {"_target_": f"{__name__}.unbox", "_args_": [_Box(value)]}


def for_hydra(node: dict[str, Any], key: str, datamodule: object | None) -> dict[str, Any]:
    """Returns the node at `key` as `hydra.utils.instantiate` is to get it."""
    rewriter = _Rewriter(datamodule)
    return {"_convert_": "all"} | rewriter.rewrite(node, key, is_built=True)


class _Rewriter:
    def __init__(self, datamodule: object | None) -> None:
        self._datamodule = datamodule

    def rewrite(self, value: Any, key: str, is_built: bool) -> Any:
        """Rewrites a value. Without `is_built`, it is below `_recursive_: false`."""
        if isinstance(value, list):
            return [self.rewrite(item, key, is_built) for item in value]
        if not isinstance(value, dict):
            return self._leaf(value, key, is_built=True)
        if is_built and "_convert_" in value:
            return self._only_links(value, key, is_built)

        is_node = is_built and "_target_" in value
        builds_children = is_built and value.get("_recursive_") is not False
        entries = {}
        for name, item in value.items():
            if is_node and name in _HYDRA_KEYWORDS:
                entries[name] = item
            else:
                entries[name] = self.rewrite(item, f"{key}.{name}", builds_children)
        if not is_node:
            # As pairs, so that Hydra does not take a `_target_` among them for a node.
            pairs = [[name, item] for name, item in entries.items()]
            return {"_target_": _ATTRIBUTE_DICT, "_args_": [pairs]}
        if not builds_children:
            entries["_recursive_"] = True  # its children are now nodes that only make mappings
        return entries

    def _only_links(self, value: Any, key: str, is_built: bool) -> Any:
        """Leaves the mappings of a value as they are, for Hydra to convert."""
        if isinstance(value, list):
            return [self._only_links(item, key, is_built) for item in value]
        if not isinstance(value, dict):
            return self._leaf(value, key, is_built)
        is_built = is_built and value.get("_recursive_") is not False
        return {
            name: self._only_links(item, f"{key}.{name}", is_built) for name, item in value.items()
        }

    def _leaf(self, value: Any, key: str, is_built: bool) -> Any:
        """Fills in a text's links. Whatever else looks like an interpolation is literal text."""
        if not isinstance(value, str):
            return value
        if link := late.LINK.fullmatch(value):
            linked = self._follow(link[1], key)
            if is_built:
                return _boxed(linked)
            return linked

        def as_text(link: re.Match[str]) -> str:
            return str(self._follow(link[1], key))

        text = late.LINK.sub(as_text, value)
        if is_built and "${" in text:  # Hydra resolves twice, so escaping is not enough
            return _boxed(text)
        return resolving.escape(text)

    def _follow(self, path: str, key: str) -> Any:
        """Returns the data module's attribute at a dotted path, or for no path the data module."""
        setting = key + "=${datamodule:" + path + "}"
        if self._datamodule is None:
            raise Refused(
                f"{setting} needs a built data module.\nA link works in model and in callbacks, "
                "with data.module or the data.*_dataset keys."
            )
        if not path:
            return self._datamodule
        try:
            return operator.attrgetter(path)(self._datamodule)
        except AttributeError as error:
            raise Refused(
                f"{setting} is not there: {error}.\n"
                "Name an attribute that __init__ sets, or a property: setup() has not run yet."
            ) from None
