"""Takes what a rank says to its log, and for rank 0 also to the console and into the facts."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from trainer_app.config import secrets
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.protocol.console import Console, Event, Progress, Text
from trainer_app.protocol.messages import Report
from trainer_app.protocol.outcome import Outcome


class RankOutput:
    """Where one rank's output, reports and outcome go. Secrets are masked on the way."""

    def __init__(
        self, rank: int, console: Console, log_folder: Path | None, facts: RunFacts
    ) -> None:
        self._is_rank_zero = rank == 0
        self._console = console
        self._facts = facts
        self._log_file = _open_log(log_folder, rank)
        self._log = Console(self._log_file)
        self._failure_is_logged = False

    def send(self, message: Event | Report) -> None:
        """Shows an event, or records a report."""
        if not isinstance(message, Text | Progress):
            self._facts.record(message)
            return
        if isinstance(message, Text):
            message = replace(message, text=secrets.mask(message.text))
        self._log.show(message)
        if self._is_rank_zero:
            self._console.show(message)

    def conclude(self, outcome: Outcome) -> Outcome:
        """Returns the outcome with its secrets masked, and logs the rank's first failure."""
        outcome = replace(
            outcome,
            error=secrets.mask(outcome.error),
            trace=secrets.mask(outcome.trace),
            text=secrets.mask(outcome.text),
        )
        if outcome.error and not self._failure_is_logged:
            self._failure_is_logged = True
            self._log.conclude(outcome)
        return outcome

    def close(self) -> None:
        """Closes the log."""
        with suppress(OSError):
            self._log_file.close()


def _open_log(folder: Path | None, rank: int) -> TextIO:
    if folder is None:
        return open(os.devnull, "a", encoding="utf-8")
    return open(folder / f"rank-{rank}.log", "a", encoding="utf-8")
