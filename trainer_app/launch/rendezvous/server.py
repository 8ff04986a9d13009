"""The rendezvous server: a small process beside agent 0, to which every agent stays connected.

It holds the roll call, and then relays. Each agent sends and gets a fixed number of messages per
round, so the traffic grows with the number of agents and no faster.
"""

import math
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainer_app.errors import Refused
from trainer_app.launch.rendezvous import membership, network
from trainer_app.launch.rendezvous.hangs import MAX_SILENCE, HangDetector
from trainer_app.launch.rendezvous.membership import JoinRequest
from trainer_app.launch.rendezvous.messages import (
    Greeting,
    Halt,
    Inspect,
    JobEnded,
    Quit,
    RankStatus,
    Reply,
    RoundKind,
    RoundValue,
    StatusHeard,
    StillServing,
    Stop,
    ToAgent,
    ToServer,
    Waiting,
    lost,
)
from trainer_app.launch.rendezvous.silence import Silence
from trainer_app.protocol import codec
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.outcome import Outcome, worst

_TICK = 0.2
# The longest wait for an agent that is importing, checking a checkpoint or ending its ranks.
_ROUND_TIMEOUT = 1800.0
_FIRST_NOTICE = 2.0  # seconds until the agents are told who is missing
_NOTICE_INTERVAL = 30.0
_STILL_SERVING_INTERVAL = 5.0


class RendezvousServer:
    """Serves one job, from its roll call to its end."""

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        timeout: float,
        same_versions: bool = True,
        drops_frozen: bool = False,
    ) -> None:
        """`timeout` is for the roll call. With `same_versions`, the packages must be alike.

        With `drops_frozen`, an agent that falls silent while the ranks run is lost at once, and
        not only after `trainer.hang_timeout`.
        """
        self._listener = listener
        self._token = token
        self._timeout = timeout
        self._same_versions = same_versions
        self._drops_frozen = drops_frozen
        self._next_still_serving = 0.0
        self._selector = selectors.DefaultSelector()
        self._deadline = time.monotonic() + timeout  # of the roll call, and later of a round
        self._ending: Outcome | None = None  # what everyone is told, latecomers too

        # The roll call.
        self._joined: dict[int, JoinRequest] = {}
        self._members: dict[Channel, int] = {}  # the index of each joined agent that is connected
        self._arrivals = 0  # agents that have asked to join, refused ones included
        self._expected_arrivals = 0
        self._all_joined = False
        self._next_notice = time.monotonic() + _FIRST_NOTICE

        # The present round.
        self._parts: dict[int, RoundValue] = {}
        self._relayed: set[type] = set()  # which of `Stop` and `Halt` all have heard
        self._hangs = HangDetector()
        self._silences: dict[int, Silence] = {}  # of the agents, once any has reported on its ranks

    def serve(self, job_deadline: float = math.inf) -> None:
        """Returns once the job has ended, and all who were still to come have been told why."""
        self._selector.register(self._listener, selectors.EVENT_READ)
        while not self._is_finished():
            for key, _ in self._selector.select(_TICK):
                if isinstance(key.fileobj, Channel):
                    self._read(key.fileobj)
                elif key.fileobj is self._listener:
                    self._accept()
            self._deadline = min(self._deadline, job_deadline)
            self._check_clock()

    def _is_finished(self) -> bool:
        if not self._ending:
            return False
        return self._arrivals >= self._expected_arrivals or time.monotonic() > self._deadline

    # Connections.

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            connection.settimeout(MAX_SILENCE)
            network.enable_keepalive(connection)
            channel = Channel(connection, ToServer)
            channel.send(Greeting(self._token))
            self._selector.register(channel, selectors.EVENT_READ)

    def _shut_out_other_hosts(self) -> None:
        self._selector.unregister(self._listener)
        if listener := network.narrow_to_loopback(self._listener):
            self._listener = listener
            self._selector.register(listener, selectors.EVENT_READ)

    def _read(self, channel: Channel) -> None:
        for message in channel.receive():
            if channel in self._members:
                self._handle(channel, message)
            elif isinstance(message, JoinRequest) and 0 <= message.index < message.count:
                self._admit(channel, message)
        if not channel.open:
            self._disconnect(channel)

    def _disconnect(self, channel: Channel) -> None:
        self._selector.unregister(channel)
        channel.close()
        if channel in self._members:
            self._end_without(self._members.pop(channel), "died or lost its network")

    def _broadcast(self, message: ToAgent) -> None:
        for channel in self._members:
            channel.send(message)

    def _end(self, outcome: Outcome) -> None:
        """Ends the job for all. The first reason stands."""
        if not self._ending:
            self._ending = outcome
            self._broadcast(JobEnded(outcome))

    def _end_without(self, index: int, symptom: str) -> None:
        """Ends the job for the loss of an agent."""
        if not self._ending:
            nodes = membership.node_of(index, self._joined)
            self._end(lost(str(self._joined[index]), nodes, symptom))

    # The roll call.

    def _admit(self, channel: Channel, request: JoinRequest) -> None:
        self._arrivals += 1
        self._expected_arrivals = min(request.count, self._expected_arrivals or request.count)
        if self._ending:
            channel.send(JobEnded(self._ending))
            return
        try:
            membership.check(request, self._joined, self._same_versions)
        except Refused as error:
            self._turn_away(channel, error)
            return
        server_address = network.plain(channel.socket.getsockname()[0])
        self._joined[request.index] = replace(request, server_address=server_address)
        self._members[channel] = request.index
        if len(self._joined) == request.count:
            self._assign_places()

    def _turn_away(self, channel: Channel, error: Refused) -> None:
        if self._all_joined:  # a stray does not end a job that is under way
            text = f"another job is running at this address and port.\n{error}"
            channel.send(JobEnded(Outcome("refused", text)))
        else:
            self._end(Outcome.of(error))
            channel.send(JobEnded(Outcome.of(error)))

    def _assign_places(self) -> None:
        requests = [self._joined[index] for index in sorted(self._joined)]
        try:
            assignments = membership.assign(requests)
        except Refused as error:
            self._end(Outcome.of(error))
            return
        if assignments[0].public_address is None:
            self._shut_out_other_hosts()
        self._reply(assignments)
        self._all_joined = True

    # Rounds.

    def _handle(self, channel: Channel, message: ToServer) -> None:
        index = self._members[channel]
        match message:
            case RoundValue():
                self._add_part(index, message)
            case RankStatus():
                channel.send(StatusHeard())
                self._hangs.record(index, message, time.monotonic())
                self._end_silence(index)
            case Stop() | Halt():
                self._relay_once(message)
            case Quit():
                self._end(message.outcome)

    def _end_silence(self, index: int) -> None:
        if not self._silences:
            self._silences = {agent: Silence() for agent in self._joined}
        self._silences[index].end()

    def _relay_once(self, message: Stop | Halt) -> None:
        if type(message) in self._relayed:
            return
        self._relayed.add(type(message))
        if isinstance(message, Halt):
            self._deadline = time.monotonic() + _ROUND_TIMEOUT
        self._broadcast(message)

    def _add_part(self, index: int, part: RoundValue) -> None:
        self._parts[index] = part
        opener, opening = next(iter(self._parts.items()))
        if (part.kind, part.tag) != (opening.kind, opening.tag):
            self._end(self._out_of_step(opener, index))
        if self._ending:
            return
        if part.kind == "done":  # the others may train for any time yet, so no deadline starts
            self._hangs.record_done(index)
        elif len(self._parts) == 1:
            self._deadline = time.monotonic() + _ROUND_TIMEOUT
        if len(self._parts) == len(self._joined):
            values = [self._parts[agent].value for agent in sorted(self._parts)]
            self._finish_round(part.kind, values)

    def _out_of_step(self, *indices: int) -> Outcome:
        """Returns the failure for agents that have come to different rounds."""
        places = [
            f"{self._joined[index]} is at {self._parts[index].kind}({self._parts[index].tag!r})"
            for index in sorted(indices)
        ]
        error = f"the nodes are out of step: {', but '.join(places)}."
        fix = "Install the same version of trainer-app on each."
        return Outcome("failed", f"{error}\n{fix}", "error")

    def _finish_round(self, kind: RoundKind, values: list[Any]) -> None:
        match kind:
            case "share":
                self._reply_to_all(values[0])
            case "collect":
                self._reply([values] + [[] for _ in values[1:]])
            case "maximum":
                self._reply_to_all(max(values))
            case "done":
                self._reply_to_all(worst(codec.convert(value, Outcome) for value in values))
            case "agree":
                self._require_same_devices(values)

    def _require_same_devices(self, descriptions: list[str]) -> None:
        for index, description in enumerate(descriptions):
            if description != descriptions[0]:
                error = (
                    f"{self._joined[0]} has {descriptions[0]}, "
                    f"but {self._joined[index]} has {description}.\n"
                    "Set trainer.accelerator and trainer.devices."
                )
                self._end(Outcome("refused", error))
                return
        self._reply_to_all(None)

    def _reply_to_all(self, value: Any) -> None:
        self._reply([value for _ in self._joined])

    def _reply(self, values: list[Any]) -> None:
        """Sends each agent the value at its index, and makes ready for the next round."""
        self._parts.clear()
        self._relayed.clear()
        self._hangs.clear()
        self._silences.clear()
        self._deadline = math.inf
        for channel, index in self._members.items():
            channel.send(Reply(values[index]))

    # Time limits.

    def _check_clock(self) -> None:
        if self._ending or not self._joined:
            return
        now = time.monotonic()
        if self._drops_frozen:
            self._check_for_frozen_agent(now)
        if self._all_joined:
            self._check_for_hang(now)
            self._check_round_deadline(now)
        else:
            self._check_roll_call_deadline(now)

    def _check_for_frozen_agent(self, now: float) -> None:
        """Ends the job without a silent agent, and shows the others that node 0 is not frozen.

        Agent 0 shares its node with this server, so it is only held up, as by a paused terminal.
        """
        if now > self._next_still_serving:
            self._next_still_serving = now + _STILL_SERVING_INTERVAL
            self._broadcast(StillServing())
        for index, silence in self._silences.items():
            if index != 0 and index not in self._parts and silence.is_too_long():
                self._end_without(index, "is frozen")

    def _check_roll_call_deadline(self, now: float) -> None:
        if now > self._deadline:
            missing = membership.describe_missing(self._joined)
            error = (
                f"{missing} did not join within {self._timeout:g} s.\n"
                "Start it with the same command, check that it can reach node 0's port, "
                "or raise launcher.timeout."
            )
            self._end(Outcome("failed", error, "lost", lost=membership.missing_nodes(self._joined)))
        elif now > self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            missing = membership.describe_missing(self._joined)
            seconds_left = self._deadline - now
            self._broadcast(Waiting(f"waiting for {missing}, for up to {seconds_left:.0f} s more"))

    def _check_round_deadline(self, now: float) -> None:
        if now > self._deadline:
            late = next(index for index in self._joined if index not in self._parts)
            self._end_without(late, "does not answer")

    def _check_for_hang(self, now: float) -> None:
        if Halt in self._relayed:
            return
        hang = self._hangs.find(len(self._joined), now)
        if hang is None:
            return
        if hang.frozen:
            self._end_without(hang.agent, "is frozen")
            return
        step = self._hangs.next_step()
        if isinstance(step, Inspect):
            self._broadcast(step)
        elif step:
            for channel, index in self._members.items():
                if index == hang.agent:
                    channel.send(step)
            self._hangs.clear()
