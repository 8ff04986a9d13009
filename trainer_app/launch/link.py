"""An agent's side of its connection to the hub."""

from collections import deque
from multiprocessing.connection import wait
from typing import Any

from trainer_app.control.channel import Channel, Message
from trainer_app.control.console import Console
from trainer_app.control.outcome import Ended, Outcome
from trainer_app.launch.hub import lost


class Link:
    def __init__(self, channel: Channel, hub: str, console: Console) -> None:
        self.channel, self.hub, self.console = channel, hub, console
        self.send, self.fileno = channel.send, channel.fileno
        self._inbox: deque[Message] = deque()

    def next(self, timeout: float | None) -> Message | None:
        """The next message, if one comes in time. Raises `Ended` when the job is over for everyone."""
        if not self._inbox and self.channel.open and wait([self.fileno()], timeout):
            self._inbox.extend(self.channel.receive())
        if not self._inbox:
            if not self.channel.open:
                raise Ended(lost(f"node 0 ({self.hub})"))
            return None
        message = self._inbox.popleft()
        if "end" in message:
            raise Ended(Outcome(**message["end"]))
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
