"""The collectives of agents: calls that return once every agent of the job has made them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from trainer_app.launch.rendezvous.client import RendezvousClient
from trainer_app.launch.rendezvous.messages import RoundValue
from trainer_app.protocol import codec
from trainer_app.protocol.outcome import Outcome

T = TypeVar("T")


class Rounds:
    """Exchanges values between the agents. Every agent must make the same calls in the same order.

    A `tag` says in a few words what a call is for. If two agents come with different tags, the
    job fails and names both, where it would otherwise mix their values up.

    Values travel as JSON. Give `as_type` for one that is not plain JSON, such as a dataclass.
    """

    def __init__(self, client: RendezvousClient, is_first: bool) -> None:
        self._client = client
        self._is_first = is_first

    def share(self, tag: str, produce: Callable[[], T], as_type: Any = Any) -> T:
        """Calls `produce` on agent 0 only, and returns its value on every agent."""
        value = None
        if self._is_first:
            value = produce()
        reply = self._client.exchange(RoundValue("share", tag, value))
        return cast(T, codec.convert(reply, as_type))

    def collect(self, tag: str, value: T, as_type: Any = Any) -> list[T]:
        """Returns every agent's value on agent 0, and an empty list on the others."""
        reply = self._client.exchange(RoundValue("collect", tag, value))
        return [codec.convert(item, as_type) for item in reply]

    def maximum(self, tag: str, value: int) -> int:
        """Returns the largest of the agents' values."""
        return int(self._client.exchange(RoundValue("maximum", tag, value)))

    def agree_on_devices(self, description: str) -> None:
        """Refuses the job unless every agent describes its ranks' devices alike."""
        self._client.exchange(RoundValue("agree", "the devices", description))

    def finish_ranks(self, tag: str, outcome: Outcome) -> Outcome:
        """Says how this agent's ranks ended, and returns the outcome that explains all agents'."""
        reply = self._client.exchange(RoundValue("done", tag, outcome))
        return codec.convert(reply, Outcome)
