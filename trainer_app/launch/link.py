"""An agent's side of its connection to the hub."""

from collections import deque
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from trainer_app.launch.hub import lost
from trainer_app.protocol import codec
from trainer_app.protocol.channel import Channel, Message
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Ended, Outcome


class Link:
    def __init__(self, channel: Channel, hub: str, console: Console) -> None:
        self.channel, self.hub, self.console = channel, hub, console
        self.send, self.fileno = channel.send, channel.fileno
        self._inbox: deque[Message] = deque()
        self.failure: Outcome | None = None  # why the ranks were halted, until they start again

    def halt(self, failure: Outcome | None = None) -> None:
        """Has every agent end its ranks. All hear why, so that the cause outlasts the node that found it."""
        self.failure = self.failure or failure
        self.send(halt=failure)

    def _ended(self, outcome: Outcome) -> Ended:
        """A node that is lost after a rank has failed does not hide that failure."""
        first = self.failure
        if first is None or outcome.cause != "lost":
            return Ended(outcome)
        then = f"Then {outcome.error}"
        return Ended(
            replace(
                outcome,
                error=f"{first.error}\n{then}",
                trace=first.trace and f"{first.trace}{then}\n",
            )
        )

    def next(self, timeout: float | None) -> Message | None:
        """The next message, if one comes in time. Raises `Ended` when the job is over for everyone."""
        if not self._inbox and self.channel.open and wait([self.fileno()], timeout):
            self._inbox.extend(self.channel.receive())
        if not self._inbox:
            if not self.channel.open:
                raise self._ended(lost(f"node 0 ({self.hub})"))
            return None
        message = self._inbox.popleft()
        if "end" in message:
            raise self._ended(codec.convert(message["end"], Outcome))
        if message.get("halt"):
            self.failure = self.failure or codec.convert(message["halt"], Outcome)
        return message

    def ask(self, **message: Any) -> Any:
        """Sends this agent's part of a round, and returns the hub's reply once every agent has sent its own."""
        self.send(**message)
        while True:
            answer = self.next(None) or {}
            if "reply" in answer:
                return answer["reply"]
            if "waiting" in answer:
                self.console.line(answer["waiting"])
