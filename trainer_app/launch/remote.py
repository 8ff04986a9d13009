"""Starts a job's agents through ssh or srun, and shows here what the first one says.

Each gets its orders as one line of JSON on standard input, so no value passes through a shell or shows in `ps`. The
input then stays open as a lifeline: a number on it is a signal, and its end means that this process is gone.
"""

import json
import os
import re
import secrets
import select
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from multiprocessing.connection import wait
from typing import IO, Any, cast

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.launch import environment, network, processes
from trainer_app.plan.topology import Topology, ports_for
from trainer_app.protocol import codec, signals
from trainer_app.protocol.console import EVENT, Console
from trainer_app.protocol.outcome import Outcome

FLAG = "--agent"
_AGENT = [sys.executable, "-m", "trainer_app", FLAG]
_BEAT, _SILENCE = 2.0, 60.0
_LAST_WORD = 5.0  # seconds that an agent gets to leave once the job is over


def ssh_command(host: str, config: Config) -> list[str]:
    # These two are read when the interpreter starts, so they cannot wait for the orders.
    early = {"PYTHONPATH": os.environ.get("PYTHONPATH"), "LD_LIBRARY_PATH": None}
    early |= {
        name: config.launcher.env[name] or os.environ.get(name)
        for name in early.keys() & config.launcher.env
    }
    command = ["env", *(f"{name}={value}" for name, value in early.items() if value), *_AGENT]
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": max(1, int(min(config.launcher.timeout / 2, 20))),
        "ServerAliveInterval": 5,
        "ServerAliveCountMax": 4,
    }
    flags = [part for name, value in options.items() for part in ("-o", f"{name}={value}")]
    return [
        "ssh",
        "-T",
        *flags,
        "--",
        host,
        f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}",
    ]


def srun_command(nodes: int) -> list[str]:
    layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    return [
        "srun",
        *layout,
        "--whole",
        "--cpu-bind=none",
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--export=ALL",
        *_AGENT,
    ]


def _address_of(hosts: list[str]) -> str:
    """Node 0 as the other nodes can reach it. They do not have this machine's ssh aliases."""
    settings = subprocess.run(
        ["ssh", "-G", "--", hosts[0]], capture_output=True, text=True, check=False
    ).stdout
    name = (
        match[1] if (match := re.search(r"^hostname (\S+)", settings, re.MULTILINE)) else hosts[0]
    )
    with suppress(OSError):
        if not network.is_loopback(address := socket.gethostbyname(name)):
            return address
        return (
            name if len(set(hosts)) == 1 or not network.is_loopback(name) else socket.gethostname()
        )
    return name


class _Started:
    def __init__(
        self, name: str, command: list[str], orders: dict[str, Any], env: dict[str, str]
    ) -> None:
        self.name = name
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
        streams = cast(list[IO[bytes]], [self.process.stdout, self.process.stderr])
        self.pending = {stream.fileno(): b"" for stream in streams}
        self.outcomes: dict[bool, Outcome] = {}  # by whether it is the first agent's
        self.said: list[str] = []
        self.send(json.dumps(orders))

    def send(self, line: str) -> None:
        with suppress(OSError):
            cast(IO[bytes], self.process.stdin).write(line.encode() + b"\n")
            cast(IO[bytes], self.process.stdin).flush()

    def read(self, fd: int, console: Console) -> None:
        data = os.read(fd, 2**16)
        *lines, self.pending[fd] = (self.pending[fd] + (data or b"\n")).split(b"\n")
        for line in filter(None, lines):
            text, is_event, event = line.decode(errors="replace").partition(EVENT)
            self.said = [*self.said, text.strip()][-20:] if text.strip() else self.said
            with suppress(ValueError):
                kind, content = json.loads(event) if is_event else ("", {})
                if kind == "outcome":
                    self.outcomes[fd == cast(IO[bytes], self.process.stdout).fileno()] = (
                        codec.convert(content, Outcome)
                    )
                elif kind:
                    console.show(kind, content)
        if not data:
            del self.pending[fd]

    def failure(self) -> Outcome:
        said = "\n".join(self.said) or f"exit status {self.process.wait()}"
        fix = "Each node needs this Python and this directory at the same paths; ssh must log in without a prompt."
        return Outcome(
            "failed", f"{self.name} could not be reached or was lost:\n{said}\n{fix}", "lost"
        )


def run(config: Config, topology: Topology, job: dict[str, Any], console: Console) -> Outcome:
    launcher, token, env = config.launcher, secrets.token_hex(8), dict(os.environ)
    environment.stated(config)
    try:
        ssh = topology.role == "ssh"
        address = launcher.master_addr or (
            _address_of(launcher.hosts) if ssh and topology.count > 1 else topology.address
        )
        ports = (launcher.master_port,) if launcher.master_port else ports_for(token)
        agent = replace(topology, role="agent", address=address, ports=ports, token=token)
        orders = {
            "job": job,
            "topology": asdict(agent),
            "env": environment.forwarded(config) if ssh else {},
            "grace": launcher.grace,
        }
        if ssh:
            started = [
                _Started(
                    f"node {index} ({host})",
                    ssh_command(host, config),
                    orders | {"index": index},
                    env,
                )
                for index, host in enumerate(launcher.hosts)
            ]
        else:  # one task per node takes the whole allocation, however the job divided it
            per_task = (
                r"SLURM_(NTASKS\w*|NPROCS|TASKS_PER_NODE|\w+_PER_TASK|GPU_BIND)|SRUN_CPUS_PER_TASK"
            )
            env = {name: value for name, value in env.items() if not re.fullmatch(per_task, name)}
            started = [_Started("the srun step", srun_command(topology.count), orders, env)]
    except FileNotFoundError as error:
        raise Refused(
            f"{error.filename} is not on the PATH.\nInstall it, or use launcher=local."
        ) from None
    try:
        return _follow(started, console, launcher.grace)
    finally:
        for each in started:
            each.process.kill()
            with suppress(OSError):
                each.process.communicate()


def _follow(started: list[_Started], console: Console, grace: float) -> Outcome:
    """Shows the agents' output until they end. Once a connection is lost, the others get `grace` seconds to save."""
    asked: list[int] = []
    lost: _Started | None = None
    sent, by_request = 0, False  # an agent that is still starting dies of a signal without a word
    next_beat, deadline = 0.0, float("inf")
    with signals.handled(asked.append):
        while (
            open_ := {fd: each for each in started for fd in each.pending}
        ) and time.monotonic() < deadline:
            for fd in cast(list[int], wait(list(open_), 0.1)):
                open_[fd].read(fd, console)
            if lost is None and (
                lost := next((s for s in started if not s.pending and not s.outcomes), None)
            ):
                by_request = any(number not in signals.REQUEUE for number in asked)
                asked.append(signal.SIGTERM)
                deadline = min(deadline, time.monotonic() + grace)
            if any(
                first or each.cause == "lost" for s in started for first, each in s.outcomes.items()
            ):
                deadline = min(
                    deadline, time.monotonic() + _LAST_WORD
                )  # ssh and srun wait long for a dead node
            while asked[sent:] or time.monotonic() > next_beat:
                lines, next_beat = (
                    [str(int(number)) for number in asked[sent:]],
                    time.monotonic() + _BEAT,
                )
                sent += len(lines)
                for each in started:
                    each.send("\n".join(lines))
    outcomes = [
        each.outcomes[first]
        for first in (True, False)
        for each in started
        if first in each.outcomes
    ]
    number = next((number for number in asked if number not in signals.REQUEUE), 0)
    if lost and not by_request:
        return lost.failure()
    outcome = (
        outcomes[0] if outcomes else Outcome("stopped", text="stopped before the ranks started")
    )
    outcome.signal = outcome.signal or number
    return outcome


@contextmanager
def received() -> Iterator[tuple[dict[str, Any], Topology]]:
    """In an agent that `run` started: takes the orders, and keeps hold of the lifeline."""
    stdin = os.fdopen(os.dup(0), "rb", buffering=0)
    orders = json.loads(stdin.readline())
    os.environ.update(orders["env"])
    over_ssh = "index" in orders
    lifeline = processes.fork(
        _hold_lifeline, stdin, os.getpid(), _SILENCE if over_ssh else None, orders["grace"]
    )
    index = orders["index"] if over_ssh else int(os.environ["SLURM_PROCID"])
    try:
        yield orders["job"], Topology(**orders["topology"] | {"index": index})
    finally:
        processes.end(lifeline)


def _hold_lifeline(stdin: IO[bytes], agent: int, silence: float | None, grace: float) -> None:
    os.close(1)
    os.close(2)
    while select.select([stdin], [], [], silence)[0] and (line := stdin.readline()):
        if line.strip():
            os.kill(agent, int(line))
    os.kill(agent, signal.SIGTERM)
    time.sleep(grace)
    os.kill(agent, signal.SIGKILL)
