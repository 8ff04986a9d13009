"""A rank's part of the trial all-reduce: it measures, and reports how far it came."""

import os
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from trainer_app.doctor.progress import STUCK_SECONDS, RankProgress, Stage
from trainer_app.protocol.channel import frame
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Place, Rank

_POLL_SECONDS = 0.02
_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class ReduceTask:
    """Asks a rank to time an all-reduce until `deadline`."""

    deadline: float
    pipe: int  # the descriptor for the rank's `RankProgress`; it works when the network does not


def main(rank: Rank, task: ReduceTask) -> Outcome:
    """Measures until the rank is done, stuck or out of time, and writes its progress to the pipe.

    A collective cannot be interrupted, so a thread does the work while this one keeps the time.
    """
    trial = _Trial(rank.place)
    thread = threading.Thread(target=trial.run, daemon=True)
    thread.start()
    while thread.is_alive() and time.monotonic() < task.deadline:
        if trial.progress().seconds_in_stage >= STUCK_SECONDS:
            break
        thread.join(_POLL_SECONDS)
    os.write(task.pipe, frame(trial.progress()).encode())
    return Outcome("finished")


class _Trial:
    """Takes the measurements on one thread, and shows its progress to another."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._lock = threading.Lock()
        self._progress = RankProgress()
        self._stage_started = time.monotonic()

    def progress(self) -> RankProgress:
        """Returns how far the trial has come by now."""
        with self._lock:
            return replace(self._progress, seconds_in_stage=time.monotonic() - self._stage_started)

    def run(self) -> None:
        """Takes the measurements. An exception ends them, and becomes part of the progress."""
        try:
            self._measure()
        except Exception as error:
            one_line = " ".join(str(error).split())
            text = one_line[:_MAX_ERROR_LENGTH] or type(error).__name__
            with self._lock:
                self._progress = replace(self._progress, error=text)

    def _measure(self) -> None:
        # These import torch, which may hang or fail. That is the stage "importing".
        from trainer_app.distributed.group import Group
        from trainer_app.doctor import measure

        self._enter("connecting")
        group = Group(self._place)
        if group.device.backend is None:  # such a device has one rank, and no collectives
            self._enter("done")
            return
        self._enter("reducing", backend=group.device.backend, world_size=group.world_size)
        latency = measure.latency(group)
        self._enter("timing", latency=latency)
        links = measure.link_speeds(group, self._place.nodes)
        self._enter("timing", links=links)
        bus_bandwidth = None
        if group.world_size > 1:
            bus_bandwidth = measure.bus_bandwidth(group)
        self._enter("done", bus_bandwidth=bus_bandwidth)

    def _enter(self, stage: Stage, **results: Any) -> None:
        """Starts a stage and its clock, and records the results of the one before."""
        with self._lock:
            self._progress = replace(self._progress, stage=stage, **results)
            self._stage_started = time.monotonic()
