"""The hub: a small process beside agent 0, to which every agent keeps one connection.

It holds the roll call, and then relays. Each agent sends and gets a fixed number of messages per round, so the traffic
grows with the number of agents and no faster.
"""

import math
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from trainer_app.errors import Refused
from trainer_app.launch import network, rollcall
from trainer_app.launch.rendezvous import GREETING
from trainer_app.launch.rollcall import Card
from trainer_app.protocol import codec
from trainer_app.protocol.channel import Channel, Message
from trainer_app.protocol.outcome import Outcome, worst

BEAT = 1.0  # seconds between an agent's reports on its ranks
_SILENT = 15.0  # an agent that has not reported for so long is itself stuck
_ROUND = 1800.0  # the longest wait for an agent that is importing, checking a checkpoint or ending its ranks
_FIRST_NOTICE, _NOTICE_EVERY = 2.0, 30.0


class Hub:
    def __init__(
        self, listener: socket.socket, token: str, timeout: float, same_versions: bool = True
    ) -> None:
        self.listener, self.token, self.timeout, self.same_versions = (
            listener,
            token,
            timeout,
            same_versions,
        )
        self.selector = selectors.DefaultSelector()
        self.cards: dict[int, Card] = {}
        self.members: dict[Channel, int] = {}
        self.expected: int | None = None
        self.arrivals = 0
        self.seated = False
        self.ending: Outcome | None = None  # what everyone is told, latecomers too
        self.deadline = time.monotonic() + timeout
        self.next_notice = time.monotonic() + _FIRST_NOTICE
        self.answers: dict[int, Any] = {}
        self.reports: dict[
            int, tuple[float, bool, list[int]]
        ] = {}  # when, whether overdue, and how far
        self.told: set[str] = set()

    def serve(self, last: float = math.inf) -> None:
        """Returns once the job has ended and all who are still to come have been told why."""
        self.selector.register(self.listener, selectors.EVENT_READ)
        while not (
            self.ending
            and (self.arrivals >= (self.expected or 0) or time.monotonic() > self.deadline)
        ):
            for key, _ in self.selector.select(0.2):
                if isinstance(key.fileobj, Channel):
                    self._read(key.fileobj)
                else:
                    self._accept()
            self.deadline = min(self.deadline, last)
            self._watch_clock()

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self.listener.accept()
            connection.settimeout(_SILENT)
            network.watch(connection)
            channel = Channel(connection)
            channel.send(greeting=GREETING, token=self.token)
            self.selector.register(channel, selectors.EVENT_READ)

    def _read(self, channel: Channel) -> None:
        for message in channel.receive():
            if channel in self.members:
                if (
                    "report" in message
                ):  # only data that goes unacknowledged shows a link that still works one way
                    channel.send(heard=True)
                self._handle(self.members[channel], message)
            else:
                with suppress(KeyError, TypeError, AttributeError):  # not one of ours
                    self._admit(channel, Card(**message["card"]))
        if not channel.open:
            self.selector.unregister(channel)
            channel.close()
            if (index := self.members.pop(channel, None)) is not None:
                self._end(lost(str(self.cards[index])))

    def _admit(self, channel: Channel, card: Card) -> None:
        self.arrivals += 1
        self.expected = min(card.count, self.expected or card.count)
        try:
            if not self.ending:
                rollcall.check(card, self.cards, self.same_versions)
                card.reached = network.plain(channel.socket.getsockname()[0])
                self.cards[card.index], self.members[channel] = card, card.index
                if len(self.cards) == card.count:
                    self._reply(
                        [
                            asdict(seat)
                            for seat in rollcall.seats([self.cards[i] for i in range(card.count)])
                        ]
                    )
                    self.seated = True
                return
        except Refused as error:
            if self.seated:  # a stray does not end a job that is under way
                channel.send(
                    end=asdict(
                        Outcome(
                            "refused", f"another job is running at this address and port.\n{error}"
                        )
                    )
                )
                return
            self._end(Outcome.of(error))
        if self.ending:
            channel.send(end=self.ending)

    def _handle(self, index: int, message: Message) -> None:
        if "quit" in message:
            self._end(codec.convert(message["quit"], Outcome))
        elif "report" in message:
            overdue, position = message["report"]
            self.reports[index] = time.monotonic(), overdue, position
        elif "round" in message:
            self.answers[index] = message["value"]
            if message["round"] == "done":
                self.reports[index] = math.inf, True, [2**62]
            elif len(self.answers) == 1:
                self.deadline = time.monotonic() + _ROUND
            if len(self.answers) == len(self.cards):
                self._decide(message["round"], [self.answers[i] for i in range(len(self.cards))])
        elif not self.told >= message.keys():  # `stop` or `halt`, which everyone hears once
            self.told |= message.keys()
            if "halt" in message:
                self.deadline = time.monotonic() + _ROUND
            self._tell(**message)

    def _decide(self, kind: str, values: list[Any]) -> None:
        if kind == "done":
            values = [worst(codec.convert(value, Outcome) for value in values)]
        elif kind == "most":
            values = [max(values)]
        elif kind == "agree":
            for index, value in enumerate(values):
                if value != values[0]:
                    text = f"{self.cards[0]} has {values[0]}, but {self.cards[index]} has {value}."
                    self._end(
                        Outcome("refused", f"{text}\nSet trainer.accelerator and trainer.devices.")
                    )
                    return
        self._reply(
            [values if kind == "collect" else values[0], *[values[0]] * (len(self.cards) - 1)]
        )

    def _reply(self, values: list[Any]) -> None:
        self.answers, self.reports, self.told, self.deadline = {}, {}, set(), math.inf
        for channel, index in self.members.items():
            channel.send(reply=values[index])

    def _tell(self, **message: Any) -> None:
        for channel in self.members:
            channel.send(**message)

    def _end(self, outcome: Outcome) -> None:
        if not self.ending:
            self.ending = outcome
            self._tell(end=outcome)

    def _watch_clock(self) -> None:
        now = time.monotonic()
        if self.ending or not self.cards:
            return
        if self.seated:
            self._find_hang(now)
        if now > self.deadline and self.seated:
            late = next(card for index, card in self.cards.items() if index not in self.answers)
            self._end(lost(str(late), "does not answer"))
        elif now > self.deadline:
            error = f"{rollcall.missing(self.cards)} did not join within {self.timeout:g} s."
            fix = "Start it with the same command, check that it can reach node 0's port, or raise launcher.timeout."
            self._end(Outcome("failed", f"{error}\n{fix}", "lost"))
        elif now > self.next_notice and not self.seated:
            self.next_notice = now + _NOTICE_EVERY
            self._tell(
                waiting=f"waiting for {rollcall.missing(self.cards)}, for up to {self.deadline - now:.0f} s more"
            )

    def _find_hang(self, now: float) -> None:
        """The job hangs when no rank anywhere makes progress. The one furthest behind is what the rest wait for."""
        if len(self.reports) < len(self.cards) or "halt" in self.told:
            return
        silent = [index for index, (when, _, _) in self.reports.items() if now - when > _SILENT]
        heard = {index: report for index, report in self.reports.items() if index not in silent}
        if not heard or not all(overdue for _, overdue, _ in heard.values()):
            return
        if silent:
            self._end(lost(str(self.cards[silent[0]]), "is frozen"))
            return
        behind = min(heard, key=lambda index: heard[index][2])
        next(channel for channel, index in self.members.items() if index == behind).send(blame=True)
        self.reports = {}


def lost(who: str, how: str = "died or lost its network") -> Outcome:
    return Outcome("failed", f"{who} {how}.\nSee its output and its logs for why.", "lost")
