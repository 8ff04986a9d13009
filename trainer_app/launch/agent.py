"""An agent: the process that answers for one node, or one rank, from the roll call to the job's end.

It never computes and never touches CUDA, so that it can fork ranks as often as a restart or a sweep needs.
Every agent of a job calls the same methods in the same order.
"""

import math
import os
import platform
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar, cast

from trainer_app.config.schema import Config
from trainer_app.errors import Failed, Refused
from trainer_app.launch import child, environment, hardware, network, processes, rendezvous
from trainer_app.launch.facts import RunFacts
from trainer_app.launch.hub import Hub
from trainer_app.launch.link import Link
from trainer_app.launch.ranks import RankProcess
from trainer_app.launch.requeue import TimeLimit, after_stop
from trainer_app.launch.rollcall import Card, Seat
from trainer_app.launch.supervise import Supervisor
from trainer_app.plan.topology import LOOPBACK, Topology
from trainer_app.protocol import codec, signals
from trainer_app.protocol.console import Console, Quiet
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Place

T = TypeVar("T")


def versions() -> dict[str, str]:
    found = {
        name: metadata.version(name).partition("+")[0] for name in ("torch", "pytorch-lightning")
    }
    return {"python": ".".join(platform.python_version_tuple()[:2]), **found}


class Agent:
    seat: Seat
    link: Link
    address: str  # at which this agent reached node 0
    interface: str | None

    def __init__(
        self,
        config: Config,
        topology: Topology,
        console: Console,
        listener: socket.socket | None = None,
    ):
        self.config, self.topology, self.console = config, topology, console
        self.first = topology.index == 0
        self.requests = signals.Requests()
        self.same_versions = self.checks_interface = True
        self.deadline = (
            math.inf
        )  # for the whole job: an agent that the others then wait for is named
        self.timeout = config.launcher.timeout
        self._listener, self._token = listener, rendezvous.next_token(topology)
        self._hub: BaseProcess | None = None
        self._gpus: list[int | None] = []
        self._time_limit = TimeLimit(config.launcher.grace) if self.first else None

    def serve(self, work: Callable[["Agent"], Outcome]) -> Outcome:
        """Joins the job, does `work`, shows the outcome, and leaves nothing running."""
        with signals.handled(self.requests.note):
            try:
                processes.unblock_signals()
                with environment.applied(environment.stated(self.config)):
                    self._join()
                    outcome = work(self)
                    self._show(outcome)
                    self._part(outcome)
            except (Failed, Ended) as error:
                outcome = self._quit(Outcome.of(error))
            except signals.Interrupted as stop:
                text = f"stopped by {signals.name(stop.args[0])} before the ranks started"
                outcome = self._quit(Outcome("stopped", signal=stop.args[0], text=text))
            finally:
                if hasattr(self, "link"):
                    self.link.channel.close()
                if self._hub:
                    processes.end(self._hub)
        return outcome

    def _show(self, outcome: Outcome) -> None:
        self.requests.patient = True
        self.console.conclude(outcome)

    def _part(self, outcome: Outcome) -> None:
        """No agent leaves before the first has done its last duties: a launcher may kill the rest when one exits."""
        if self.first and outcome.status == "stopped" and (said := after_stop(outcome.signal)):
            self.console.line(said)
        asked = 0 if self.requests.number in signals.REQUEUE else self.requests.number
        with suppress(Ended):
            asked = self.link.ask(round="most", value=asked)
        outcome.signal = (
            outcome.signal or asked
        )  # one that came too late to stop this job still stops a sweep

    def _quit(self, outcome: Outcome) -> Outcome:
        self._show(outcome)
        if hasattr(self, "link"):
            self.link.send(quit=outcome)
            # The hub stays for agents that are still to come, to tell them why.
            deadline, asked = time.monotonic() + 1, self.requests.number
            while self._hub and self._hub.exitcode is None and self._hosts_hub():
                self._hub.join(0.05)
                if (asked or self.requests.number) and time.monotonic() > deadline:
                    break
        return outcome

    def _hosts_hub(self) -> bool:
        """False on a second node 0, whose own hub nobody came to."""
        ours, theirs = self._ends
        return ours == theirs or network.is_loopback(theirs)

    def _join(self) -> None:
        topology, started = self.topology, time.monotonic()
        chosen = {"launcher.interface": self.config.launcher.interface, **os.environ}
        for source in "launcher.interface", "GLOO_SOCKET_IFNAME":
            if self.checks_interface and (name := chosen.get(source)):
                network.check_interface(name, source)
        port = self._host_hub() if self.first else None
        self.address, ports = rendezvous.locate(topology, self._token, port, self.timeout)
        taken = self.first and port is None  # by a second node 0, or by a stranger
        patience = 3 if taken else self.timeout
        channel = rendezvous.connect(
            self.address, ports, self._token, started + patience, self._notice
        )
        if isinstance(channel, str):
            if taken:
                raise Refused(
                    f"port {ports[0]} is in use on {socket.gethostname()}.\nSet another launcher.master_port."
                )
            error = f"cannot reach node 0 at {self.address}:{ports[0]} within {self.timeout:g} s: {channel}."
            fix = "Start it there, check launcher.master_addr, open launcher.master_port, or raise launcher.timeout."
            raise Ended(Outcome("failed", f"{error}\n{fix}", "lost"))
        self.link = Link(channel, self.address, self.console)
        self._ends = [
            network.plain(end[0])
            for end in (channel.socket.getsockname(), channel.socket.getpeername())
        ]
        card = Card(
            topology.index,
            topology.count,
            topology.per_rank,
            topology.node,
            host=socket.gethostname(),
            cpus=f"{hardware.machine()} {hardware.affinity()}",
            gpus=hardware.gpus_in_view(),
            versions=versions() if topology.count > 1 else {},
            config=self.config.raw,
        )
        self.seat = Seat(**self.link.ask(card=asdict(card)))
        # A host's own name may resolve to loopback. Then the address that the other hosts came in on is the one.
        own, self.address = (
            self.seat.hub or end if network.is_loopback(end) else end for end in self._ends
        )
        self.interface = self.config.launcher.interface or network.interface_of(own)
        if isinstance(self.console, Quiet) and self.seat.local and topology.launcher != "env":
            self.console.errors = False

    def _notice(self, text: str) -> None:
        speaks = (
            isinstance(self.console, Quiet) and self.console.errors and not self.topology.per_rank
        )
        (Console() if speaks else self.console).line(text)

    def _host_hub(self) -> int | None:
        topology = self.topology
        listener = self._listener or network.listen(
            topology.ports, network.is_loopback(topology.address)
        )
        if listener is None:
            return None
        with listener:
            self._hub = processes.fork(
                lambda: Hub(listener, self._token, self.timeout, self.same_versions).serve(
                    self.deadline
                )
            )
            return int(listener.getsockname()[1])

    def share(self, produce: Callable[[], T]) -> T:
        """Agent 0 calls `produce`, and every agent gets what it returned. That must be fit for JSON."""
        return cast(T, self.link.ask(round="share", value=produce() if self.first else None))

    def collect(self, value: T) -> list[T]:
        """Every agent's value on agent 0, and an empty list on the others."""
        values = self.link.ask(round="collect", value=value)
        return cast(list[T], values) if self.first else []

    def gpus(
        self,
        visible: int | None = None,
        config: Config | None = None,
        console: Console | None = None,
    ) -> list[int | None]:
        """A GPU or None for each of this agent's ranks. The first call checks that the nodes are alike."""
        config, console = config or self.config, console or self.console
        if not self._gpus:
            if visible is None:
                visible = hardware.visible_gpus() if config.trainer.accelerator != "cpu" else 0
            self._gpus = hardware.assign(config.trainer, self.topology, self.seat, visible)
            kind = "CPU" if self._gpus[0] is None else "GPU"
            self.link.ask(round="agree", value=f"{len(self._gpus)} {kind} ranks")
            if self.topology.launcher == "mpirun" and len(hardware.affinity()) < min(
                len(self._gpus), os.cpu_count() or 1
            ):
                console.warn(
                    "mpirun has bound all ranks of a node to one core.\nAdd --bind-to none to mpirun."
                )
        return self._gpus

    def run(
        self,
        entry: child.Entry,
        task: Any,
        *,
        config: Config | None = None,
        console: Console | None = None,
        facts: RunFacts | None = None,
        logs: Path | None = None,
        saves: bool = False,
        alone: bool = False,
    ) -> Outcome:
        """Calls `entry(rank, **args)` on every rank, or with `alone` on a job of one rank. All get the same outcome.

        With `saves`, ranks answer a stop request themselves. Without, it ends them.
        """
        config, console, facts = config or self.config, console or self.console, facts or RunFacts()
        gpus = self.gpus(config=config, console=console)
        store = network.listen([0], self.seat.hub is None) if self.first else None
        port = self.share(lambda: store.getsockname()[1] if store else 0)
        places = self._places(gpus, port, store.fileno() if store else None, alone)
        self.requests.patient, self.link.failure = True, None
        ranks: list[RankProcess] = []
        supervisor = Supervisor(ranks, self.link, self.requests, console, saves)
        try:
            ranks.extend(
                RankProcess(p, config, entry, task, self.interface, console, logs, facts)
                for p in places
            )
            outcome = (
                supervisor.run(self._time_limit if saves else None)
                if ranks
                else Outcome("finished")
            )
            # Ranks stay up until all agents are done: others may still be reading what they sent.
            return codec.convert(self.link.ask(round="done", value=outcome), Outcome)
        except Ended as ended:
            return ended.outcome
        finally:
            supervisor.let_writes_finish()
            for rank in ranks:
                rank.end()
            if store:
                store.close()
            if ranks and self.first:
                facts.record_position(ranks[0].heartbeat)

    def _places(
        self, gpus: list[int | None], port: int, listener: int | None, alone: bool
    ) -> list[Place]:
        seat, name = self.seat, self.topology.launcher
        cores, devices = hardware.cores_per_rank(seat, len(gpus)), len(gpus) * seat.agents_on_node
        if alone:
            return (
                [Place(0, 0, 0, 1, 1, gpus[0], cores, name, LOOPBACK, port, listener)]
                if self.first
                else []
            )
        return [
            Place(
                rank,
                local,
                seat.node,
                seat.nodes,
                devices,
                gpu,
                cores,
                name,
                self.address,
                port,
                None if rank else listener,
            )
            for local, gpu in enumerate(gpus, seat.local)
            for rank in [seat.node * devices + local]
        ]
