"""An agent's side of its connection to the rendezvous server."""

import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from trainer_app.launch.rendezvous import network
from trainer_app.launch.rendezvous.discovery import ServerLocation
from trainer_app.launch.rendezvous.membership import JoinRequest, NodeAssignment
from trainer_app.launch.rendezvous.messages import (
    Greeting,
    Halt,
    JobEnded,
    Reply,
    RoundValue,
    ToAgent,
    ToServer,
    Waiting,
    lost,
)
from trainer_app.launch.rendezvous.silence import Silence
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.protocol import codec
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.outcome import Ended, Outcome

_FIRST_NOTICE = 2.0  # seconds until the user is told what the agent waits for
_NOTICE_INTERVAL = 30.0
_RETRY_INTERVAL = 0.1
_SHORTEST_ATTEMPT = 0.2
_LONGEST_ATTEMPT = 3.0
_TICK = 1.0


class Unreachable(Exception):
    """The server could not be reached in time. The text says what stood in the way."""

    def __init__(self, obstacle: str, location: ServerLocation) -> None:
        super().__init__(obstacle)
        self.location = location


def connect(
    locate: Callable[[], ServerLocation], token: str, deadline: float, notify: Callable[[str], None]
) -> "RendezvousClient":
    """Returns a client of this job's server, trying each of its ports until the deadline.

    `locate` is asked before each attempt.
    """
    obstacle = ""
    next_notice = time.monotonic() + _FIRST_NOTICE
    while True:
        location = locate()
        for port in location.ports:
            timeout = min(_LONGEST_ATTEMPT, max(_SHORTEST_ATTEMPT, deadline - time.monotonic()))
            try:
                channel = _open_channel(location.address, port, token, timeout)
                if channel:
                    return RendezvousClient(channel, location.address)
                obstacle = "another program or job answers there"
            except OSError as error:
                if port == location.ports[0]:  # the only one that messages name
                    obstacle = (error.strerror or "no answer").lower()
            if time.monotonic() > deadline:
                raise Unreachable(obstacle, location)
        if time.monotonic() > next_notice:
            next_notice += _NOTICE_INTERVAL
            notify(f"waiting for node 0 at {location} ({obstacle})")
        time.sleep(_RETRY_INTERVAL)


def _open_channel(address: str, port: int, token: str, timeout: float) -> Channel | None:
    """Returns a channel to this job's server, or None if something else answers on the port."""
    channel = Channel(socket.create_connection((address, port), timeout=timeout), ToAgent)
    if channel.receive() != [Greeting(token)]:
        channel.close()
        return None
    channel.socket.settimeout(None)
    network.enable_keepalive(channel.socket)
    return channel


class RendezvousClient:
    """Sends an agent's messages, and reads the server's.

    Every method that reads raises `Ended` once the job is over for all agents.
    """

    def __init__(self, channel: Channel, server_name: str) -> None:
        """`server_name` is the server's host as the user or the launcher gave it."""
        self.channel = channel
        self.local_address = network.plain(channel.socket.getsockname()[0])
        self.server_address = network.plain(channel.socket.getpeername()[0])
        self._server_name = server_name
        self._inbox: deque[ToAgent] = deque()
        self._failure: Outcome | None = None  # why the ranks were halted, until they start again
        self._silence: Silence | None = None

    @property
    def server_is_on_this_host(self) -> bool:
        """Whether the connection stays within this host."""
        return self.local_address == self.server_address or network.is_loopback(self.server_address)

    def give_up_on_frozen_server(self) -> None:
        """Takes node 0 for lost once the server is silent. That must have `drops_frozen`."""
        self._silence = Silence()

    def send(self, message: ToServer) -> None:
        """Sends a message, and waits for no answer."""
        self.channel.send(message)

    def receive(self, timeout: float) -> ToAgent | None:
        """Returns the next message, or None if none comes in time."""
        if not self._inbox and self.channel.open and wait([self.channel.fileno()], timeout):
            self._inbox.extend(self.channel.receive())
        if not self._inbox:
            if not self.channel.open:
                raise self._lost_server("died or lost its network")
            if self._silence and self._silence.is_too_long():
                raise self._lost_server("is frozen")
            return None
        if self._silence:
            self._silence.end()
        message = self._inbox.popleft()
        if isinstance(message, JobEnded):
            raise Ended(self._with_earlier_failure(message.outcome))
        if isinstance(message, Halt):
            self._failure = self._failure or message.failure
        return message

    def join(self, request: JoinRequest, notify: Callable[[str], None]) -> NodeAssignment:
        """Returns this agent's place once all have joined. `notify` hears who is still missing."""
        self.send(request)
        while True:
            message = self.receive(_TICK)
            if isinstance(message, Reply):
                return codec.convert(message.value, NodeAssignment)
            if isinstance(message, Waiting):
                notify(message.text)

    def exchange(self, part: RoundValue) -> Any:
        """Sends this agent's part of a round, and returns the reply once all have sent theirs."""
        self.send(part)
        while True:
            message = self.receive(_TICK)
            if isinstance(message, Reply):
                return message.value

    def halt(self, failure: Outcome | None = None) -> None:
        """Has every agent end its ranks.

        All hear why, so that the cause outlasts the node that found it.
        """
        self._failure = self._failure or failure
        self.send(Halt(failure))

    def forget_failure(self) -> None:
        """Drops the reason for the last halt, because the ranks start again."""
        self._failure = None

    def _lost_server(self, symptom: str) -> Ended:
        first = LostNode(0, self._server_name, agents=(0,))
        return Ended(self._with_earlier_failure(lost(str(first), (first,), symptom)))

    def _with_earlier_failure(self, outcome: Outcome) -> Outcome:
        """Keeps a node that is lost after a rank has failed from hiding that failure."""
        failure = self._failure
        if failure is None or outcome.cause != "lost":
            return outcome
        sequel = f"Then {outcome.error}"
        trace = None
        if failure.trace:
            trace = f"{failure.trace}{sequel}\n"
        return replace(outcome, error=f"{failure.error}\n{sequel}", trace=trace)
