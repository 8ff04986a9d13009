"""Reads `data.path` of `data=tokens`: one file or folder, or a mapping of weighted sources."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer_app.errors import Refused
from trainer_app.recipes.tokens.mixture import LEAST_SHARE

_EXAMPLE = "data.path='{web: {path: web/, weight: 3}, code: {path: code/, weight: 1}}'"


class Source(NamedTuple):
    """Some shards, and their part in the training samples."""

    name: str  # empty where data.path is a single path
    key: str  # the config's key that holds the path
    path: str
    share: float  # The shares add up to 1.


def read_sources(setting: Any) -> list[Source]:
    """Returns the sources by name, so that the order in which they were typed does not matter."""
    if not setting:
        raise Refused(
            "data=tokens needs data.path.\nGive it a .bin or .npy file, a folder of them, or a "
            "mixture. To make shards from text, see: python -m trainer_app.recipes.tokens --help"
        )
    if not isinstance(setting, Mapping):
        return [Source("", "data.path", str(setting), share=1.0)]

    entries = {str(name): entry for name, entry in setting.items()}
    for name, entry in entries.items():
        _check_entry(f"data.path.{name}", entry)
    weights = {name: _weight(name, entry["weight"]) for name, entry in entries.items()}
    total = math.fsum(weights.values())
    sources = []
    for name in sorted(entries):
        share = weights[name] / total
        if share < LEAST_SHARE:
            raise Refused(
                f"data.path.{name}.weight={weights[name]:g} is less than a millionth of all "
                "weights.\nRaise it, or remove the source."
            )
        sources.append(Source(name, f"data.path.{name}.path", str(entries[name]["path"]), share))
    return sources


def _check_entry(key: str, entry: Any) -> None:
    if not isinstance(entry, Mapping) or set(entry) != {"path", "weight"}:
        raise Refused(
            f"{key}={entry} must have a path and a weight, and nothing else.\nWrite {_EXAMPLE}."
        )
    if not isinstance(entry["path"], str | int | os.PathLike) or entry["path"] == "":
        raise Refused(f"{key}.path={entry['path']} is not a path.\nGive one file or one folder.")


def _weight(name: str, value: Any) -> float:
    try:
        weight = float(str(value))  # It is a text if it comes from ${oc.env:NAME}.
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise Refused(
            f"data.path.{name}.weight={value} must be a number above 0.\n"
            "To train without this source, remove it from data.path."
        )
    return weight
