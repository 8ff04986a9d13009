"""Reads the files that the W&B client writes offline."""

import json
import struct
from dataclasses import dataclass, field

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


@dataclass
class Offline:
    id: str = ""
    group: str = ""
    x_axis: str = ""
    closed: bool = False
    config: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)


def records(content):
    """The file is a LevelDB log: pieces with a 7-byte header, which never cross a block."""
    at, pending = HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    found = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        found.append(run := Offline())
        for record in records(path.read_bytes()):
            run.id, run.group = record.run.run_id or run.id, record.run.run_group or run.group
            run.x_axis = record.metric.step_metric or run.x_axis
            run.closed |= record.HasField("exit")
            run.config |= values(record.config.update)
            run.rows += [values(record.history.item)] if record.HasField("history") else []
    return found
