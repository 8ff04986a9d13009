"""Follows the agents that ssh or srun has started, until their job ends."""

import math
import signal
import time
from collections.abc import Iterable
from dataclasses import replace
from multiprocessing.connection import wait
from typing import cast

from trainer_app.config.schema import LauncherConfig
from trainer_app.launch.starters.connection import Connection
from trainer_app.launch.starters.remote_agent import ForwardedSignal, KeepAlive
from trainer_app.plan.lost_nodes import LostNode, agents_of
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome

_TICK = 0.1
_KEEP_ALIVE_INTERVAL = 2.0
_EXIT_TIMEOUT = 5.0  # seconds that an agent gets to leave once the job is over
_ANSWER_TIMEOUT = 15.0  # and to show that it has survived a loss, where the job may go on


class Follower:
    """Shows the agents' output until they end, and passes this process's signals on to them.

    Once a connection breaks, the other agents are stopped, and get `launcher.grace` to save.
    """

    def __init__(
        self,
        connections: list[Connection],
        hosts: list[str],
        console: Console,
        launcher: LauncherConfig,
    ) -> None:
        """`hosts` names each agent's node."""
        self._connections = connections
        self._hosts = hosts
        self._console = console
        self._launcher = launcher
        self._signals: list[int] = []  # that this process has received
        self._signals_sent = 0
        self._next_keep_alive = 0.0
        self._deadline = math.inf
        self._over_since = math.inf
        self._broken: Outcome | None = None  # the failure of the connection that broke first

    def run(self) -> Outcome:
        """Returns the job's outcome once every stream has ended, or the time for that is up."""
        with signals.handled(self._signals.append):
            while self._is_any_open() and not self._has_waited_enough():
                self._read()
                self._notice_broken_connection()
                self._notice_end()
                self._send_signals()
        return self._outcome()

    def _is_any_open(self) -> bool:
        return any(connection.open_descriptors for connection in self._connections)

    def _has_waited_enough(self) -> bool:
        """Returns whether to give up on open streams. ssh and srun wait long for a dead node."""
        now = time.monotonic()
        timeout = _EXIT_TIMEOUT
        if self._launcher.min_nodes and self._silent_nodes():
            timeout = _ANSWER_TIMEOUT
        return now > min(self._deadline, self._over_since + timeout)

    def _read(self) -> None:
        owners = {}
        for connection in self._connections:
            owners.update(dict.fromkeys(connection.open_descriptors, connection))
        for descriptor in cast(list[int], wait(list(owners), _TICK)):
            owners[descriptor].read(descriptor, self._console)

    def _notice_broken_connection(self) -> None:
        broken = [connection for connection in self._connections if connection.is_broken]
        if not broken or self._deadline < math.inf:
            return
        self._deadline = time.monotonic() + self._launcher.grace
        # An agent that is still starting dies of a signal without a word, which is no failure.
        if not self._stop_signal():
            indices = [connection.index for connection in broken if connection.index is not None]
            failure = broken[0].failure(all_had_joined=self._folder() is not None)
            self._broken = replace(failure, lost=self._nodes(indices))
        self._send_to_all(ForwardedSignal(signal.SIGTERM))

    def _notice_end(self) -> None:
        """Notes when agent 0 has ended, or another one has found a node to be lost."""
        outcomes = self._outcomes()
        if 0 in outcomes or any(outcome.cause == "lost" for outcome in outcomes.values()):
            self._over_since = min(self._over_since, time.monotonic())

    def _send_signals(self) -> None:
        while self._signals_sent < len(self._signals):
            self._send_to_all(ForwardedSignal(self._signals[self._signals_sent]))
            self._signals_sent += 1
        if time.monotonic() > self._next_keep_alive:
            self._next_keep_alive = time.monotonic() + _KEEP_ALIVE_INTERVAL
            self._send_to_all(KeepAlive())

    def _send_to_all(self, message: ForwardedSignal | KeepAlive) -> None:
        for connection in self._connections:
            connection.send(message)

    def _stop_signal(self) -> int:
        """Returns the first signal that asked for a stop and not for a requeue, or 0."""
        return next((number for number in self._signals if number not in signals.REQUEUE), 0)

    def _folder(self) -> str | None:
        """Returns the job's folder, which agent 0 takes once all have joined."""
        return self._connections[0].folder

    def _outcomes(self) -> dict[int, Outcome]:
        """Returns the outcomes of the agents that can still be reached, in their order."""
        outcomes = _merged(connection.outcomes for connection in self._connections)
        return dict(sorted(outcomes.items()))

    def _cut_off(self) -> dict[int, Outcome]:
        """Returns the outcomes of the agents that could no longer hear this process."""
        return _merged(connection.cut_off for connection in self._connections)

    def _verdict(self) -> Outcome:
        """Returns the outcome that counts, which is agent 0's if no connection has broken.

        Without that, the word of the rendezvous server counts more than that of an agent which has
        only lost sight of it.
        """
        if self._broken:
            return self._broken
        outcomes = self._outcomes() or self._cut_off()
        if 0 in outcomes:
            return outcomes[0]
        if not outcomes:
            return Outcome("stopped", text="stopped before the ranks started")
        return min(outcomes.values(), key=lambda outcome: 0 in agents_of(outcome.lost))

    def _silent_nodes(self) -> list[int]:
        """Returns the nodes that may have been lost along with the one that is known to be.

        Agent 0 is not among them: it may be writing a checkpoint, and if it is gone, all say so.
        """
        if self._over_since == math.inf:
            return []
        known = agents_of(self._verdict().lost)
        if not known:
            return []
        ended = {each.index for each in self._connections if not each.open_descriptors}
        accounted_for = known | ended | self._outcomes().keys() | self._cut_off().keys()
        return [index for index in range(1, len(self._hosts)) if index not in accounted_for]

    def _nodes(self, indices: Iterable[int]) -> tuple[LostNode, ...]:
        return tuple(LostNode(index, self._hosts[index], (index,)) for index in sorted(indices))

    def _outcome(self) -> Outcome:
        outcome = self._verdict()
        lost = [replace(node, host=self._hosts[node.node]) for node in outcome.lost]
        if lost and self._outcomes():
            others = {*self._silent_nodes(), *self._cut_off()} - agents_of(lost)
            lost += self._nodes(others)
        number = outcome.signal or self._stop_signal()
        if lost and self._signals:  # the agents may have ended before they heard of it
            number = self._stop_signal() or self._signals[0]
        return replace(outcome, signal=number, run_dir=self._folder(), lost=tuple(lost))


def _merged(parts: Iterable[dict[int, Outcome]]) -> dict[int, Outcome]:
    outcomes = {}
    for part in parts:
        outcomes.update(part)
    return outcomes
