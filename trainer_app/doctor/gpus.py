"""A node's GPUs, as torch sees them."""

import os
from typing import Any


def hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def inventory(measure: bool) -> dict[str, Any]:
    """Call it in a child, since it touches CUDA. Without `measure` it only counts, and opens no device."""
    found: dict[str, Any] = {"visible": 0, "devices": [], "versions": {}, "error": None}
    try:
        import torch

        found["visible"] = torch.cuda.device_count()
        if found["visible"]:
            found["versions"]["CUDA"] = str(torch.version.cuda or torch.version.hip)
            if torch.distributed.is_nccl_available():
                found["versions"]["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        for index in range(found["visible"] * measure):
            free, total = torch.cuda.mem_get_info(index)
            found["devices"].append(
                {"name": torch.cuda.get_device_name(index), "free": free, "total": total}
            )
    except Exception as error:
        found["error"] = str(error).strip().partition("\n")[0]
    return found
