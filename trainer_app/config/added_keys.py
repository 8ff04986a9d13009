"""The arguments that the recipes' config files have gained since the first release.

At its default, such an argument changes nothing. So a run that was stored without it is still the
same run, and a user's subclass or copy of a recipe that does not take it is still built.
"""

from typing import Any

_DEFAULTS: dict[str, Any] = {
    "vocab_size": 256,
    "lora": {"rank": None, "alpha": None, "targets": None},
    "chat_template": None,
    "max_tokens": None,
}


def is_at_default(name: str, value: Any) -> bool:
    """Returns whether an argument is one of these, and has its default."""
    return name in _DEFAULTS and value == _DEFAULTS[name]


def without_defaults(node: dict[str, Any]) -> dict[str, Any]:
    """Returns a node without those of these arguments that have their defaults."""
    return {name: value for name, value in node.items() if not is_at_default(name, value)}


def is_same_model(first: dict[str, Any] | None, second: dict[str, Any]) -> bool:
    """Returns whether two nodes build the same model, whichever releases they are from."""
    return first is not None and without_defaults(first) == without_defaults(second)
