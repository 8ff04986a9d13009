"""Runs a job's only rank in the agent's own process, for `trainer_app.run`.

Nothing supervises such a rank, since nothing could end it. It speaks on the console directly.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, TextIO

from trainer_app.launch import environment
from trainer_app.launch.ranks import entry
from trainer_app.launch.ranks.entry import EntryFunction, RankDescription
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.launch.ranks.output import RankOutput
from trainer_app.launch.ranks.supervisor import announce_stop
from trainer_app.launch.slurm.requeue import TimeLimit
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console, Text
from trainer_app.protocol.heartbeat import Heartbeat, Phase
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.protocol.signals import StopRequests

# Gets an entry function with its arguments, calls it, and cleans the process up after it.
Host = Callable[[EntryFunction, Rank, Any], Outcome]

# Where it is set, ranks run in this process.
host: ContextVar[Host | None] = ContextVar("host", default=None)

_TIME_LIMIT_INTERVAL = 1.0


class InProcessRank:
    """One start of the rank. With `saves`, it answers a stop request itself."""

    def __init__(
        self, description: RankDescription, stop_requests: StopRequests, saves: bool
    ) -> None:
        self._description = description
        self._stop_requests = stop_requests
        self._saves = saves
        self._heartbeat = Heartbeat(signal=stop_requests.number)
        self._heartbeat.mark(Phase.CONNECTING, None)
        self._is_interrupted = False

    def run(
        self,
        host: Host,
        console: Console,
        log_folder: Path | None,
        facts: RunFacts,
        time_limit: TimeLimit | None,
    ) -> Outcome:
        """Runs the task to its end."""
        description = self._description
        environment.set_rank_variables(description.place, description.interface)
        with ExitStack() as stack:
            output = stack.enter_context(
                closing(RankOutput(description.place.rank, console, log_folder, facts))
            )
            rank = Rank(description.place, description.config, self._heartbeat, output)
            stack.enter_context(_streams_copied_to(output))
            stack.enter_context(signals.handled(lambda number: self._stop(number, console)))
            if time_limit:
                stack.enter_context(self._watching(time_limit, console))

            def hosted_entry(rank: Rank, task: Any) -> Outcome:
                return host(description.entry, rank, task)

            outcome = entry.run_task(rank, hosted_entry, description.task)
            if self._is_interrupted:
                outcome = Outcome("stopped", signal=self._stop_requests.number)
            facts.record_position(self._heartbeat)
            return output.conclude(outcome)

    def _stop(self, number: int, console: Console) -> None:
        self._stop_requests.record(number)
        if (self._stop_requests.at_once or not self._saves) and not self._is_interrupted:
            self._is_interrupted = True
            raise signals.Interrupted(number)
        if not self._heartbeat.signal:
            self._heartbeat.signal = number
            # The signal may have come in the middle of a write, which a second must wait for.
            threading.Thread(target=announce_stop, args=(console, number)).start()

    @contextmanager
    def _watching(self, time_limit: TimeLimit, console: Console) -> Iterator[None]:
        """Asks the rank to stop when Slurm's time limit is near."""
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(_TIME_LIMIT_INTERVAL):
                if time_limit.is_near():
                    console.line(time_limit.reason)
                    self._heartbeat.signal = self._heartbeat.signal or signal.SIGUSR2
                    return

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()


@contextmanager
def _streams_copied_to(output: RankOutput) -> Iterator[None]:
    """Makes what the user's code prints reach the rank's log too, and clear the progress bar."""
    stdout: Any = _CopiedStream("stdout", sys.stdout, output)
    stderr: Any = _CopiedStream("stderr", sys.stderr, output)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        stdout.output = stderr.output = None  # a logging handler may keep the stream


class _CopiedStream:
    """A standard stream in all but its `write`, so that a debugger still finds its terminal."""

    def __init__(
        self, kind: Literal["stdout", "stderr"], stream: TextIO, output: RankOutput
    ) -> None:
        self.output: RankOutput | None = output
        self._kind = kind
        self._stream = stream

    def write(self, text: str) -> int:
        if self.output is None or not isinstance(text, str):
            return self._stream.write(text)
        if text:
            self.output.send(Text(self._kind, text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
