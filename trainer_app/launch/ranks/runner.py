"""Runs a task on all ranks of a job. Each agent does its own node's part."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_app.config.schema import Config
from trainer_app.launch import gpu_use, hardware
from trainer_app.launch.ranks import in_process, layout
from trainer_app.launch.ranks.entry import EntryFunction, RankDescription
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.launch.ranks.handles import RankHandle
from trainer_app.launch.ranks.process_starters import ProcessStarter
from trainer_app.launch.ranks.supervisor import Supervisor, end_ranks
from trainer_app.launch.rendezvous import network
from trainer_app.launch.rendezvous.joining import Membership
from trainer_app.launch.rendezvous.rounds import Rounds
from trainer_app.launch.slurm import allocation
from trainer_app.launch.slurm.requeue import TimeLimit
from trainer_app.plan.topology import LOOPBACK, Topology
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Place
from trainer_app.protocol.signals import StopRequests


@dataclass(frozen=True)
class _Store:
    """Where rank 0 will serve torch's store. Only the first agent has the listening socket."""

    port: int
    listener: socket.socket | None

    def descriptor_for(self, rank: int) -> int | None:
        if rank == 0 and self.listener:
            return self.listener.fileno()
        return None

    def close(self) -> None:
        if self.listener:
            self.listener.close()


class RankRunner:
    """Starts, supervises and ends one agent's ranks, as often as a command asks.

    Its methods hold rounds, so every agent must call them in the same order.
    """

    def __init__(
        self,
        topology: Topology,
        membership: Membership,
        rounds: Rounds,
        stop_requests: StopRequests,
        starter: ProcessStarter,
        time_limit: TimeLimit | None,
    ) -> None:
        self._topology = topology
        self._membership = membership
        self._rounds = rounds
        self._stop_requests = stop_requests
        self._starter = starter
        self._time_limit = time_limit
        self._gpus: list[int | None] = []
        self.layout = layout.Layout()

    def assign_gpus(
        self, config: Config, console: Console, visible: int | None = None
    ) -> list[int | None]:
        """Returns a GPU, or None for the CPU, for each of this agent's ranks.

        The first call decides, and checks that the nodes are alike. `visible` is the number of
        GPUs, if the caller has counted them.
        """
        if self._gpus:
            return self._gpus
        if visible is None:
            visible = hardware.usable_gpus(config.trainer)
        topology = allocation.for_this_task(self._topology, config.trainer)
        assignment = self._membership.assignment
        gpus = hardware.assign(config.trainer, topology, assignment, visible)
        self._gpus = gpus
        self.layout = layout.agree(self._rounds, topology, assignment, gpus)
        gpu_use.check(
            config, topology, assignment, self.layout, gpus, visible, self._rounds, console
        )
        if hardware.gpu_kind(config.trainer) != "cuda":
            console.warn(
                f"trainer.accelerator={config.trainer.accelerator} is untested: nothing has run "
                "on such a device.\nCheck a run with command=verify before you rely on it."
            )

        too_few_cores = len(hardware.affinity()) < min(len(gpus), os.cpu_count() or 1)
        if self._topology.launcher == "mpirun" and too_few_cores:
            console.warn(
                "mpirun has bound all ranks of a node to one core.\nAdd --bind-to none to mpirun."
            )
        return gpus

    def run(
        self,
        entry: EntryFunction,
        task: Any,
        config: Config,
        console: Console,
        *,
        log_folder: Path | None = None,
        facts: RunFacts | None = None,
        saves: bool = False,
        alone: bool = False,
    ) -> Outcome:
        """Calls `entry(rank, task)` on every rank, and returns the same outcome on every agent.

        Rank 0 speaks on `console`, and what it reports goes into `facts`. With `saves`, the ranks
        answer a stop request themselves; without, it ends them. With `alone`, the job has only
        one rank, on the first agent.
        """
        gpus = self.assign_gpus(config, console)
        store = self._open_store()
        places = self._places(gpus, hardware.gpu_kind(config.trainer), store, alone)
        facts = facts or RunFacts()
        time_limit = self._time_limit if saves else None
        if time_limit:
            time_limit.start(console)
        client = self._membership.client
        client.forget_failure()
        self._stop_requests.stop_interrupting()

        interface = self._membership.interface
        descriptions = [RankDescription(place, config, entry, task, interface) for place in places]
        ranks: list[RankHandle] = []
        try:
            if host := in_process.host.get():
                [description] = descriptions
                rank = in_process.InProcessRank(description, self._stop_requests, saves)
                outcome = rank.run(host, console, log_folder, facts, time_limit)
            else:
                for description in descriptions:
                    ranks.append(RankHandle(self._starter, description, console, log_folder, facts))
                outcome = Supervisor(
                    ranks, client, self._stop_requests, console, saves, time_limit
                ).run()
            # Ranks stay up until all agents are done: others may still be reading what they sent.
            return self._rounds.finish_ranks(type(task).__name__, outcome)
        except Ended as ended:
            return ended.outcome
        finally:
            end_ranks(ranks, self._stop_requests)
            store.close()

    def _open_store(self) -> _Store:
        """Opens the store's port before rank 0 exists, so that all agents can be told which."""
        listener = None
        port = 0
        if self._topology.index == 0:
            on_one_host = self._membership.assignment.public_address is None
            listener = network.listen([0], loopback=on_one_host)
        if listener:
            port = network.port_of(listener)
        return _Store(self._rounds.share("the store's port", lambda: port), listener)

    def _places(
        self, gpus: list[int | None], gpu_kind: str, store: _Store, alone: bool
    ) -> list[Place]:
        """Returns the place of each rank that this agent is to start."""
        assignment = self._membership.assignment
        cores = hardware.cores_per_rank(assignment, len(gpus))
        nodes = self.layout.nodes
        devices = self.layout.devices
        address = self._membership.master_address
        if alone:
            if self._topology.index != 0:
                return []
            gpus = gpus[:1]
            nodes = 1
            devices = 1
            address = LOOPBACK

        places = []
        for rank, gpu in enumerate(gpus, start=self.layout.first_rank):
            node, local_rank = divmod(rank, devices)
            place = Place(
                rank=rank,
                local_rank=local_rank,
                node=node,
                nodes=nodes,
                devices=devices,
                gpu=gpu,
                cores=cores,
                launcher=self._topology.launcher,
                address=address,
                port=store.port,
                listener=store.descriptor_for(rank),
                gpu_kind=gpu_kind,
            )
            places.append(place)
        return places
