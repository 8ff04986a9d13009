"""The hub, with simulated nodes on loopback."""

import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict

import pytest

from tests.launch.helpers import card, config_of
from trainer_app.errors import Refused
from trainer_app.launch import network, rendezvous, rollcall
from trainer_app.launch.hub import Hub
from trainer_app.launch.link import Link
from trainer_app.protocol.console import Quiet
from trainer_app.protocol.outcome import Ended


class Counting:
    """A socket that counts the bytes that pass, both ways."""

    def __init__(self, connection):
        self.connection, self.bytes = connection, 0

    def sendall(self, data):
        self.bytes += len(data)
        self.connection.sendall(data)

    def recv(self, size):
        self.bytes += len(data := self.connection.recv(size))
        return data

    def __getattr__(self, name):
        return getattr(self.connection, name)


@contextmanager
def hub():
    """Yields its port, and a function that connects a node and sends its card."""
    links = []
    with network.listen([0], loopback=True) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=Hub(listener, "job", 60).serve, daemon=True)
        thread.start()

        def arrive(card):
            channel = rendezvous.connect("127.0.0.1", (port,), "job", time.monotonic() + 30, print)
            channel.socket = Counting(channel.socket)
            links.append(Link(channel, "127.0.0.1", Quiet()))
            links[-1].send(card=asdict(card))
            return links[-1]

        try:
            yield port, arrive
        finally:
            for link in links:
                link.channel.close()
            thread.join(10)
    assert not thread.is_alive()


def reply(link):
    while "reply" not in (message := link.next(30) or {}):
        pass
    return message["reply"]


def traffic(nodes):
    config = config_of("").raw
    with hub() as (_, arrive):
        links = [arrive(card(index, nodes, config=config)) for index in reversed(range(nodes))]
        assert [reply(link)["node"] for link in links] == list(reversed(range(nodes)))
        for kind in "agree", "share", "collect":
            for link in links:
                link.send(round=kind, value="4 GPU ranks")
            for link in links:
                reply(link)
        return sum(link.channel.socket.bytes for link in links)


def test_traffic_grows_no_faster_than_the_nodes():
    few, many = traffic(16), traffic(256)
    print(f"bytes per node: {few // 16} of 16, {many // 256} of 256")
    assert many / 256 < 1.25 * few / 16


def test_strangers_and_strays_do_not_end_a_job():
    with hub() as (port, arrive):
        for noise in b"GET / HTTP/1.1\r\n\r\n", b'{"card": 1}\n', b"[]\n":
            with socket.create_connection(("127.0.0.1", port)) as stranger:
                stranger.sendall(noise)
        other = rendezvous.connect("127.0.0.1", (port,), "other", time.monotonic() + 0.3, print)
        assert other == "another program or job answers there"
        links = [arrive(card(index, 2)) for index in range(2)]
        assert [reply(link)["nodes"] for link in links] == [2, 2]
        with pytest.raises(Ended, match="another job is running"):
            reply(arrive(card(1, 2)))
        links[1].send(round="share", value=None)
        assert links[0].ask(round="share", value="alive") == "alive"


def test_a_latecomer_hears_why_the_job_ended():
    with hub() as (_, arrive):
        for link in [arrive(card(index, 3, config={"seed": index})) for index in range(2)]:
            with pytest.raises(Ended, match="seed is 0 on node 0"):
                reply(link)
        with pytest.raises(Ended, match="seed is 0 on node 0"):
            reply(arrive(card(2, 3)))


def test_nodes_may_differ_in_paths_but_not_in_versions():
    first = card(0, 2, config={"run_dir": "a", "data": {"path": "/a"}}, versions={"torch": "2.6"})
    rollcall.check(card(1, 2, config={"run_dir": "b", "data": {"path": "/b"}}, versions=first.versions), {0: first})
    with pytest.raises(Refused, match="version of torch is 2.6 on node 0 .* and 2.7 on node 1"):
        rollcall.check(card(1, 2, config=first.config, versions={"torch": "2.7"}), {0: first})


def test_ranks_dealt_round_robin_are_seated_by_host():
    seats = rollcall.seats([card(index, 4, per_rank=True, host=host) for index, host in enumerate("abab")])
    assert [(seat.node, seat.local) for seat in seats] == [(0, 0), (1, 0), (0, 1), (1, 1)]
    with pytest.raises(Refused, match="1 ranks? on one node and 3 on another"):
        rollcall.seats([card(index, 4, per_rank=True, host=host) for index, host in enumerate("aaab")])
