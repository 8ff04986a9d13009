"""One rank as its agent sees it: its output, its heartbeat and its end."""

import codecs
import functools
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Literal, cast

from trainer_app.launch.ranks.entry import RankDescription, describe_rank
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.launch.ranks.inspector import TraceRequest
from trainer_app.launch.ranks.output import RankOutput
from trainer_app.launch.ranks.process_starters import ProcessStarter
from trainer_app.launch.rendezvous.messages import ENDED, SUSPENDED, Position
from trainer_app.launch.rendezvous.traces import RankTrace, explain
from trainer_app.protocol import signals
from trainer_app.protocol.channel import READ_SIZE
from trainer_app.protocol.console import Console, Text
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.outcome import Outcome

_ACTIVITIES = {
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
_DRAIN_TIMEOUT = 1.0


class _OutputStream:
    """A rank's stdout or stderr. A character may be split between two reads."""

    def __init__(self, kind: Literal["stdout", "stderr"], descriptor: int) -> None:
        self.descriptor = descriptor
        self._kind = kind
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> Text | None:
        """Returns the next piece of output, or None at its end."""
        data = os.read(self.descriptor, READ_SIZE)
        if not data:
            return None
        return Text(self._kind, self._decoder.decode(data))


class RankHandle:
    """Starts a rank, copies what it says to its log, and finds out how it ended.

    Rank 0 also speaks on the console, and its reports go into the facts.
    """

    def __init__(
        self,
        starter: ProcessStarter,
        description: RankDescription,
        console: Console,
        log_folder: Path | None,
        facts: RunFacts,
    ) -> None:
        self.outcome: Outcome | None = None
        self.trace: RankTrace | None = None  # its answer to the last `inspect`
        self._place = description.place
        self._log_folder = log_folder
        self._hang_folder: Path | None = None
        self._name = describe_rank(description.place)
        self._is_rank_zero = description.place.rank == 0
        self._facts = facts
        self._output = RankOutput(description.place.rank, console, log_folder, facts)
        # The log folder's path may lead through a descriptor that only this process has.
        real_folder = log_folder.resolve() if log_folder else None
        self._process = starter.start(replace(description, log_folder=real_folder))
        self.heartbeat = self._process.heartbeat
        self._open_streams = [
            _OutputStream("stdout", self._process.stdout),
            _OutputStream("stderr", self._process.stderr),
        ]

    def readers(self) -> dict[int, Callable[[], None]]:
        """Returns each descriptor that is still open, with what to call when it is readable."""
        readers: dict[int, Callable[[], None]] = {
            stream.descriptor: functools.partial(self._read_output, stream)
            for stream in self._open_streams
        }
        if self._process.channel.open:
            readers[self._process.channel.fileno()] = self._read_messages
        if self._process.inspector.open:
            readers[self._process.inspector.fileno()] = self._read_trace
        return readers

    def check_alive(self) -> None:
        """Records a crash if the process has ended without sending an outcome."""
        if self.outcome is not None:
            return
        status = self._process.exit_status()
        if status is None:
            return
        self._drain()
        if self.outcome is None:
            self._record(Outcome("failed", self._describe_crash(status), "crash"))

    def position(self) -> Position:
        """Returns how far the rank has come. A suspended process is behind any other.

        A rank that waits for the others within a sharded pass is ahead of all that do not.
        """
        if self.outcome:
            return ENDED
        if self._process.is_suspended():
            return SUSPENDED
        heartbeat = self.heartbeat
        return [int(heartbeat.waiting), heartbeat.microbatches, heartbeat.phase]

    def inspect(self, folder_name: str) -> None:
        """Asks the rank for its `trace`, and to write its records to that folder among the logs."""
        self.trace = None
        folder = None
        if self._log_folder:
            self._hang_folder = self._log_folder.resolve() / folder_name
            folder = str(self._hang_folder)
        self._process.inspector.send(TraceRequest(folder))

    def may_yet_answer(self) -> bool:
        """Returns whether its trace is still worth waiting for."""
        return not self.trace and self._process.inspector.open and not self._process.is_suspended()

    def blame(self, traces: list[RankTrace]) -> None:
        """Records a hang in which this rank is furthest behind, given the traces of all ranks."""
        phase = Phase(self.heartbeat.phase)
        finding = explain(self._place.rank, traces, self._place.world_size)
        who = "the job is stuck"
        if finding.names_the_rank:
            who = f"{self._name} is stuck {_ACTIVITIES[phase]}"
        fix = "If it is only slow, raise trainer.hang_timeout."
        if phase == Phase.CONNECTING:
            fix = (
                "Open the ports between the nodes, or set launcher.interface; "
                "command=doctor checks both."
            )
        headline = (
            f"{who} after step {self.heartbeat.step:,}: "
            f"no progress for {self.heartbeat.silence:.0f} s."
        )
        error = "\n".join(filter(None, [headline, finding.text, self._describe_records(), fix]))
        trace = f"{error}\n"
        if self._process.is_suspended():
            trace += "Its process is stopped.\n"
        if not finding.names_the_rank:
            trace += f"This is where rank {self._place.rank} waits:\n"
        trace += self._process.python_stack()
        self._record(Outcome("failed", error, "hang", trace))

    def end(self) -> None:
        """Kills the rank, reads the last that it sent, and closes its files."""
        self.check_alive()
        self._process.kill()
        self._drain()
        self._process.close()
        self._output.close()
        if self._is_rank_zero:
            self._facts.record_position(self.heartbeat)

    def _read_output(self, stream: _OutputStream) -> None:
        if output := stream.read():
            self._output.send(output)
        else:
            self._open_streams.remove(stream)

    def _read_messages(self) -> None:
        channel = self._process.channel
        for message in channel.receive():
            if isinstance(message, Outcome):
                self._record(message)
            else:
                self._output.send(message)
        if channel.unreadable:  # its outcome can no longer arrive, so the job would wait for ever
            error = f"{self._name} sent a message that cannot be read: {channel.unreadable}."
            self._record(Outcome("failed", error, "error"))

    def _read_trace(self) -> None:
        for trace in self._process.inspector.receive():
            self.trace = trace

    def _describe_records(self) -> str:
        """Returns a sentence on what the ranks have written about a hang, if anything."""
        folder = self._hang_folder
        if folder is None:
            return ""
        kinds = {
            "rank-*.txt": "each rank's stack",
            "*_trace_rank_*": "the flight recorder's dumps",
            "nccl-report-*": "NCCL's own report",
        }
        found = [kind for pattern, kind in kinds.items() if any(folder.glob(pattern))]
        if not found:
            return ""
        return f"See {folder} for {' and '.join(found)}."

    def _drain(self) -> None:
        """Reads what the rank has already sent."""
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        while time.monotonic() < deadline:
            readers = self.readers()
            ready = cast(list[int], wait(list(readers), 0))
            if not ready:
                return
            for descriptor in ready:
                readers[descriptor]()

    def _record(self, outcome: Outcome) -> None:
        """Keeps the outcome. A failure is logged at once: we may not live to end the rank."""
        self.outcome = self._output.conclude(outcome)

    def _describe_crash(self, status: int) -> str:
        if status >= 0:
            return f"{self._name} exited with status {status}.\nSee its log for why."
        hint = "See its log for why."
        if -status == signal.SIGKILL:
            hint = "The kernel does that when the machine runs out of memory."
        return f"{self._name} was killed by {signals.name(-status)}.\n{hint}"
