"""A thread in each rank that writes down where the rank stands when the job hangs."""

import faulthandler
import json
import pickle
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_app.compat import flight_recorder
from trainer_app.launch.ranks import nccl_status
from trainer_app.launch.rendezvous.traces import Collective, RankTrace
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.rank import Place

TIMEOUT = nccl_status.TIMEOUT + 5  # seconds that a rank has for its answer
_WITH_EQUAL_SHAPES = ("all_reduce", "broadcast")


@dataclass(frozen=True)
class TraceRequest:
    """Asks a rank for its `RankTrace`, and to leave its records in a folder if there is one."""

    folder: str | None


def start(channel: Channel, place: Place, name: str) -> None:
    """Answers requests from now on, while the main thread may be stuck in a call."""

    def serve() -> None:
        try:
            while channel.open:
                for request in channel.receive():
                    channel.send(_inspect(request, place, name))
        finally:  # so that the agent does not wait for an answer that cannot come
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=serve, name="inspector", daemon=True).start()


def _inspect(request: TraceRequest, place: Place, name: str) -> RankTrace:
    dumps = flight_recorder.dumps()
    records = {backend: pickle.loads(dump) for backend, dump in dumps.items()}
    called, unfinished = read_collectives(records)
    if request.folder:
        with suppress(OSError):  # the hang is still to be reported on a full disk
            _write_files(Path(request.folder), place, name, dumps, unfinished)
    return RankTrace(place.rank, name, called, unfinished, _gpu_is_busy(place))


def read_collectives(records: dict[str, Any]) -> tuple[dict[str, int], list[Collective]]:
    """Returns the last number that each group has called, and its oldest unfinished collective."""
    entries = [
        (backend, entry)
        for backend, record in records.items()
        for entry in record["entries"]
        if not entry["is_p2p"]
    ]
    entries.sort(key=lambda pair: pair[1]["time_created_ns"])
    called: dict[str, int] = {}
    unfinished: dict[str, Collective] = {}
    for backend, entry in entries:
        group_name = entry["process_group"][0]
        group = f"{backend} {group_name}"
        number = entry["collective_seq_id"]
        called[group] = max(number, called.get(group, 0))
        # Gloo retires an entry without completing it, and NCCL completes it before retiring it.
        if entry["retired"] or entry["state"] == "completed" or group in unfinished:
            continue
        operation = entry["profiling_name"]
        shapes = ""
        if operation.endswith(_WITH_EQUAL_SHAPES):
            shapes = ", ".join(map(str, entry["input_sizes"]))
        ranks = records[backend]["pg_config"].get(group_name, {}).get("ranks", "[]")
        unfinished[group] = Collective(group, number, operation, shapes, json.loads(ranks) or None)
    return called, list(unfinished.values())


def _write_files(
    folder: Path, place: Place, name: str, dumps: dict[str, bytes], unfinished: list[Collective]
) -> None:
    folder.mkdir(exist_ok=True)
    with open(folder / f"rank-{place.rank}.txt", "w", encoding="utf-8") as file:
        print(name, file=file)
        for each in unfinished:
            print(f"unfinished: {each}, number {each.number} of group {each.group}", file=file)
        print(file=file, flush=True)
        faulthandler.dump_traceback(file, all_threads=True)
    for backend, dump in dumps.items():
        (folder / f"{backend}_trace_rank_{place.rank}").write_bytes(dump)
    if nccl_status.is_reporter(place) and (report := nccl_status.report()):
        (folder / f"nccl-report-{place.rank}.txt").write_text(report, encoding="utf-8")


def _gpu_is_busy(place: Place) -> bool:
    cuda: Any = sys.modules.get("torch.cuda")
    with suppress(AttributeError, RuntimeError):  # torch is not imported yet, or the GPU has failed
        if place.gpu is not None and cuda.is_initialized():
            return not cuda.default_stream(place.gpu).query()
    return False
