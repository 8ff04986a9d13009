"""Watches an agent's ranks until they end.

It passes stop requests and failures between them and the rendezvous server.
"""

import signal
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import cast

from trainer_app.launch.ranks import inspector
from trainer_app.launch.ranks.handles import RankHandle
from trainer_app.launch.rendezvous.client import RendezvousClient
from trainer_app.launch.rendezvous.messages import (
    STATUS_INTERVAL,
    Blame,
    Halt,
    Inspect,
    RankStatus,
    Stop,
)
from trainer_app.launch.rendezvous.traces import RankTrace
from trainer_app.launch.slurm.requeue import TimeLimit
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome, worst
from trainer_app.protocol.signals import StopRequests

_TICK = 0.05
_SUSPENSION = 5.0  # a gap this long between two ticks means that the whole job was suspended
_LAST_WRITE_TIMEOUT = 600.0


class Supervisor:
    """Supervises one start of an agent's ranks."""

    def __init__(
        self,
        ranks: list[RankHandle],
        client: RendezvousClient,
        stop_requests: StopRequests,
        console: Console,
        saves: bool,
        time_limit: TimeLimit | None,
    ) -> None:
        """With `saves`, a stop request is left to the ranks to answer. Without, it ends them."""
        self._ranks = ranks
        self._client = client
        self._stop_requests = stop_requests
        self._console = console
        self._saves = saves
        self._time_limit = time_limit
        self._stop_signal = 0
        self._halted = False
        self._last_tick = time.monotonic()
        self._next_status = 0.0
        self._inspection_deadline: float | None = None

    def run(self) -> Outcome:
        """Returns how the ranks ended, once all have, one has failed or the job is halted."""
        if not self._ranks:
            return Outcome("finished")
        while not self._halted and not all(rank.outcome for rank in self._ranks):
            self._read_ranks()
            self._read_server()
            self._check_ranks()
            self._check_for_stop_request()
            if self._stop_requests.at_once or (self._stop_signal and not self._saves):
                self._client.halt()
                return Outcome("stopped", signal=self._stop_signal)
            if failure := self._worst_failure():
                self._halt_for(failure)
                break
            self._send_status()
        halted = Outcome("failed", "the job was ended.", "halted")
        return worst(rank.outcome or halted for rank in self._ranks)

    def _read_ranks(self) -> None:
        """Waits up to a tick for a rank or the server to speak, and reads the ranks that did."""
        readers: dict[int, Callable[[], None]] = {}
        for rank in self._ranks:
            readers.update(rank.readers())
        ready = cast(list[int], wait([*readers, self._client.channel.fileno()], _TICK))
        for descriptor in ready:
            if descriptor in readers:
                readers[descriptor]()

    def _read_server(self) -> None:
        while message := self._client.receive(timeout=0):
            match message:
                case Stop():
                    self._stop(message.signal)
                case Inspect():
                    self._inspection_deadline = time.monotonic() + inspector.TIMEOUT
                    for rank in self._ranks:
                        rank.inspect(message.folder_name)
                case Blame():
                    self._furthest_behind().blame(message.traces)
                case Halt():
                    self._halted = True

    def _check_ranks(self) -> None:
        """Notices crashes, and keeps a suspension of the whole job from counting as a hang."""
        now = time.monotonic()
        was_suspended = now - self._last_tick > _SUSPENSION
        self._last_tick = now
        for rank in self._ranks:
            rank.check_alive()
            if was_suspended:
                rank.heartbeat.beat = now

    def _check_for_stop_request(self) -> None:
        """Stops for Slurm's time limit, or for a signal to this process or to one of its ranks."""
        if self._time_limit and not self._stop_signal and self._time_limit.is_near():
            self._console.line(self._time_limit.reason)
            self._stop(signal.SIGUSR2)
        sent_to_a_rank = max(rank.heartbeat.signal for rank in self._ranks)
        if number := self._stop_requests.number or sent_to_a_rank:
            self._stop(number)

    def _stop(self, number: int) -> None:
        """Passes the first request to stop on to every rank and every other agent."""
        if self._stop_signal:
            return
        self._stop_signal = number
        self._client.send(Stop(number))
        for rank in self._ranks:
            rank.heartbeat.signal = rank.heartbeat.signal or number
        if self._saves:
            announce_stop(self._console, number)

    def _worst_failure(self) -> Outcome | None:
        failures = [rank.outcome for rank in self._ranks if rank.outcome and rank.outcome.error]
        if not failures:
            return None
        return worst(failures)

    def _halt_for(self, failure: Outcome) -> None:
        if failure.cause == "peer":  # it only follows from a failure elsewhere, which is the cause
            self._client.halt()
        else:
            self._client.halt(failure)

    def _furthest_behind(self) -> RankHandle:
        return min(self._ranks, key=RankHandle.position)

    def _send_status(self) -> None:
        traces = self._finish_inspection()
        if traces is None and self._last_tick < self._next_status:
            return
        self._next_status = self._last_tick + STATUS_INTERVAL
        overdue = all(rank.outcome or rank.heartbeat.overdue for rank in self._ranks)
        self._client.send(RankStatus(overdue, self._furthest_behind().position(), traces))

    def _finish_inspection(self) -> list[RankTrace] | None:
        """Returns the ranks' traces, once: when all have answered or their time is up."""
        if self._inspection_deadline is None:
            return None
        has_time = self._last_tick < self._inspection_deadline
        if has_time and any(rank.may_yet_answer() for rank in self._ranks):
            return None
        self._inspection_deadline = None
        return [rank.trace for rank in self._ranks if rank.trace]


def announce_stop(console: Console, number: int) -> None:
    """Says that a signal has come, and what follows."""
    text = f"{signals.name(number)}: saving after this step."
    if number == signal.SIGINT:
        text += " Press Ctrl-C again to end at once."
    console.line(text)


def end_ranks(ranks: list[RankHandle], stop_requests: StopRequests) -> None:
    """Kills the ranks, but first lets a checkpoint that is on its way reach the disk.

    One may have been under way when another rank failed. A second Ctrl-C cuts the wait short.
    """
    deadline = time.monotonic() + _LAST_WRITE_TIMEOUT
    for rank in ranks:
        while rank.heartbeat.writing and not rank.outcome:
            if stop_requests.at_once or time.monotonic() >= deadline:
                break
            time.sleep(_TICK)
            rank.check_alive()
    for rank in ranks:
        rank.end()
