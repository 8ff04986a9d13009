"""How `torch.save` names the storages in its archive."""

import os
import pickle
from typing import Any

import torch


def storages_by_record(value: Any) -> dict[str, torch.UntypedStorage]:
    """Returns the storages that `torch.save` would write, by the names of their records.

    It numbers them in the order in which pickling meets them.
    """
    found: dict[int, torch.UntypedStorage] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            if isinstance(part, torch.storage.TypedStorage):
                part = part._untyped_storage
            if not isinstance(part, torch.UntypedStorage):
                return None
            found.setdefault(part._cdata, part)
            return "storage"

    with open(os.devnull, "wb") as nowhere:
        Pickler(nowhere, torch.serialization.DEFAULT_PROTOCOL).dump(value)
    return {f"data/{number}": storage for number, storage in enumerate(found.values())}
