"""Writes what a test may want to count to pretend.RANK.jsonl in the working directory.

Each event has `kind`, `rank`, `step` (the finished ones), `phase`, and `where`: the nearest caller outside torch.

    sync    the host waits for the device; `cause` names the operation
    copy    between host and device, with `to` (host or device), `bytes`, `pinned` and `non_blocking`
    pin     `bytes` of pinned memory were taken, after rounding; `held` is the total then
"""

import json
import os
import sys

from trainer_app.protocol.heartbeat import Phase

heartbeat = None  # of this process's rank


def write(kind, **fields):
    rank = int(os.environ.get("RANK", 0))
    event = {"kind": kind, "rank": rank, "where": _caller(), **fields}
    if heartbeat is not None:
        event |= {"step": heartbeat.step, "phase": Phase(heartbeat.phase).name}
    with open(f"pretend.{rank}.jsonl", "a") as file:
        file.write(json.dumps(event) + "\n")


def frames():
    """Yields the callers' frames, from the innermost on."""
    frame = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _caller():
    for frame in frames():
        module = frame.f_globals.get("__name__", "")
        if not f"{module}.".startswith(("torch.", "tests.pretend.")):
            return f"{module}:{frame.f_code.co_name}"
    return "torch"
