"""An agent's ranks, seen from outside: their output, their heartbeat and their end."""

import codecs
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, cast, get_args

import psutil

from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.launch import child, processes
from trainer_app.launch.facts import RunFacts
from trainer_app.protocol import codec, signals
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.console import Console
from trainer_app.protocol.heartbeat import Heartbeat, Phase
from trainer_app.protocol.messages import Report
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Place, Rank

_DOING = {
    Phase.CONNECTING: "connecting to the other ranks",
    Phase.STARTING: "setting up",
    Phase.LOADING: "loading data",
    Phase.FORWARD: "in training_step",
    Phase.BACKWARD: "in the backward pass",
    Phase.UPDATING: "in the optimizer step or a hook",
    Phase.EVALUATING: "evaluating",
    Phase.GATHERING: "collecting the scores",
    Phase.AGREEING: "between steps",
    Phase.SAVING: "saving",
    Phase.ENDING: "ending",
}
_CONNECTING = 30.0  # the least time allowed for forming the process group


class RankProcess:
    def __init__(
        self,
        place: Place,
        config: Config,
        entry: child.Entry,
        task: Any,
        interface: str | None,
        console: Console,
        logs: Path | None,
        facts: RunFacts,
    ) -> None:
        self.place = place
        self.who = f"rank {place.rank} on {socket.gethostname()}"
        self.heartbeat = Heartbeat.shared(max(config.launcher.timeout, _CONNECTING))
        self.outcome: Outcome | None = None
        self.facts = facts
        self._log = open(
            logs / f"rank-{place.rank}.log" if logs else os.devnull, "a", encoding="utf-8"
        )  # noqa: SIM115
        self._failure_logged = False
        self._consoles = [Console(self._log), *([console] if place.rank == 0 else [])]
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        (out, out_end), (err, err_end), (self._stack, stack_end) = os.pipe(), os.pipe(), os.pipe()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {out: ("stdout", decoder("replace")), err: ("stderr", decoder("replace"))}
        stdin = os.dup(0) if place.rank == 0 and os.isatty(0) else os.open(os.devnull, os.O_RDONLY)
        fds = child.Descriptors(stdin, out_end, err_end, stack_end)
        rank = Rank(place, config, self.heartbeat, Channel(theirs))
        self._process = processes.fork(
            child.main, rank, entry, task, Channel(theirs), fds, interface
        )
        theirs.close()
        for fd in stdin, out_end, err_end, stack_end:
            os.close(fd)

    def readers(self) -> dict[int, Callable[[], None]]:
        found: dict[int, Callable[[], None]] = {
            fd: lambda fd=fd: self._copy(fd) for fd in self._streams
        }  # type: ignore[misc]
        return found | ({self._channel.fileno(): self._listen} if self._channel.open else {})

    def _show(self, kind: str, content: Any) -> None:
        for console in self._consoles:
            console.show(kind, content if kind == "progress" else secrets.mask(content))

    def _copy(self, fd: int) -> None:
        kind, decoder = self._streams[fd]
        if data := os.read(fd, 2**16):
            self._show(kind, decoder.decode(data))
        else:
            del self._streams[fd]
            os.close(fd)

    def _listen(self) -> None:
        for message in self._channel.receive():
            if message["kind"] == "outcome":
                self._record(codec.convert(message["content"], Outcome))
            elif message["kind"] == "report":
                self.facts.record(codec.convert_to_one_of(message["content"], get_args(Report)))
            else:
                self._show(message["kind"], message["content"])

    def _record(self, outcome: Outcome) -> None:
        """Keeps the outcome, and logs a failure at once: this process may not live to end the rank."""
        outcome.error = secrets.mask(outcome.error)
        outcome.trace = secrets.mask(outcome.trace)
        outcome.text = secrets.mask(outcome.text)
        self.outcome = outcome
        if outcome.error and not self._failure_logged:
            self._failure_logged = True
            self._consoles[0].conclude(outcome)

    def _drain(self) -> None:
        """Reads what the rank has already sent."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and (readers := self.readers()):
            ready = cast(list[int], wait(list(readers), 0))
            if not ready:
                break
            for fd in ready:
                readers[fd]()

    def check_alive(self) -> None:
        if self.outcome is not None or (code := self._process.exitcode) is None:
            return
        self._drain()
        if self.outcome is None:
            how = (
                f"exited with status {code}"
                if code >= 0
                else f"was killed by {signals.name(-code)}"
            )
            hint = (
                "The kernel does that when the machine runs out of memory"
                if code == -9
                else "See its log for why"
            )
            self._record(Outcome("failed", f"{self.who} {how}.\n{hint}.", "crash"))

    def position(self) -> list[int]:
        """Orders ranks by how far they have come. A stopped process is behind any other."""
        if self.outcome:
            return [2**62]
        return [-1] if self._is_stopped() else [self.heartbeat.microbatches, self.heartbeat.phase]

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def blame(self) -> None:
        """Records that this is the rank that the job waits for, with its Python stack."""
        phase, silence = Phase(self.heartbeat.phase), self.heartbeat.silence
        stack = "Its process is stopped.\n" if self._is_stopped() else ""
        with suppress(psutil.Error):
            psutil.Process(self._process.pid).send_signal(child.DUMP)
            while wait([self._stack], 0.5) and (data := os.read(self._stack, 2**16)):
                stack += data.decode(errors="replace")
        fix = "If it is only slow, raise trainer.hang_timeout."
        if phase == Phase.CONNECTING:
            fix = "Open the ports between the nodes, or set launcher.interface; command=doctor checks both."
        error = f"{self.who} is stuck {_DOING[phase]} after step {self.heartbeat.step:,}: no progress for {silence:.0f} s."
        self._record(Outcome("failed", f"{error}\n{fix}", "hang", f"{error}\n{fix}\n{stack}"))

    def end(self) -> None:
        self.check_alive()
        processes.end(self._process)
        self._drain()
        for fd in *self._streams, self._stack:
            os.close(fd)
        self._channel.close()
        with suppress(OSError):
            self._log.close()
