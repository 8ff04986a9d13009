"""Watches an agent's ranks until they end, and passes stop requests and failures between them and the hub."""

import signal
import time
from multiprocessing.connection import wait

from trainer_app.launch.hub import BEAT
from trainer_app.launch.link import Link
from trainer_app.launch.ranks import RankProcess
from trainer_app.launch.requeue import TimeLimit
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome, worst

_TICK = 0.05
_SUSPENDED = 5.0  # a gap this long between two ticks means that the whole job was suspended
_LAST_WRITE = 600.0


class Supervisor:
    """With `saves`, a stop request is left to the ranks; without, it ends them."""

    def __init__(
        self,
        ranks: list[RankProcess],
        link: Link,
        requests: signals.Requests,
        console: Console,
        saves: bool,
    ) -> None:
        self.ranks, self.link, self.requests, self.console, self.saves = (
            ranks,
            link,
            requests,
            console,
            saves,
        )
        self.stop = 0
        self.halted = False
        self.next_report = 0.0

    def run(self, limit: TimeLimit | None) -> Outcome:
        last = time.monotonic()
        while not self.halted and not all(rank.outcome for rank in self.ranks):
            self._read()
            gap, last = time.monotonic() - last, time.monotonic()
            for rank in self.ranks:
                rank.check_alive()
                if gap > _SUSPENDED:
                    rank.heartbeat.beat = last
            if limit and not self.stop and limit.is_near():
                self.console.line("Slurm's time limit is near")
                self._stop(signal.SIGUSR2)
            if asked := self.requests.number or max(rank.heartbeat.signal for rank in self.ranks):
                self._stop(asked)
            if self.requests.at_once or (self.stop and not self.saves):
                self.link.halt()
                return Outcome("stopped", signal=self.stop)
            if failures := [
                rank.outcome for rank in self.ranks if rank.outcome and rank.outcome.error
            ]:
                failure = worst(failures)
                self.link.halt(None if failure.cause == "peer" else failure)
                break
            self._report(last)
        return worst(
            rank.outcome or Outcome("failed", "the job was ended.", "halted") for rank in self.ranks
        )

    def let_writes_finish(self) -> None:
        """A checkpoint that was on its way when another rank failed is worth waiting for."""
        deadline = time.monotonic() + _LAST_WRITE
        for rank in self.ranks:
            while (
                rank.heartbeat.writing
                and not (rank.outcome or self.requests.at_once)
                and time.monotonic() < deadline
            ):
                time.sleep(_TICK)
                rank.check_alive()

    def _read(self) -> None:
        readers = {fd: read for rank in self.ranks for fd, read in rank.readers().items()}
        for ready in wait([*readers, self.link.fileno()], _TICK):
            if isinstance(ready, int) and ready in readers:
                readers[ready]()
        while message := self.link.next(0):
            if "stop" in message:
                self._stop(message["stop"])
            elif "blame" in message:
                self._behind().blame()
            self.halted |= "halt" in message

    def _stop(self, number: int) -> None:
        if not self.stop:
            self.stop = number
            self.link.send(stop=number)
            for rank in self.ranks:
                rank.heartbeat.signal = rank.heartbeat.signal or number
            if self.saves:
                again = " Press Ctrl-C again to end at once." if number == signal.SIGINT else ""
                self.console.line(f"{signals.name(number)}: saving after this step.{again}")

    def _behind(self) -> RankProcess:
        return min(self.ranks, key=RankProcess.position)

    def _report(self, now: float) -> None:
        if now >= self.next_report:
            self.next_report = now + BEAT
            overdue = all(rank.outcome or rank.heartbeat.overdue for rank in self.ranks)
            self.link.send(report=[overdue, self._behind().position()])
