"""The rendezvous server, with simulated nodes on loopback."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.launch.helpers import config_of, join_request
from trainer_app.launch.rendezvous import client, network
from trainer_app.launch.rendezvous.discovery import ServerLocation
from trainer_app.launch.rendezvous.messages import Halt, Reply, RoundValue
from trainer_app.launch.rendezvous.rounds import Rounds
from trainer_app.launch.rendezvous.server import RendezvousServer
from trainer_app.protocol.channel import frame
from trainer_app.protocol.messages import OutOfMemory, TrainTask
from trainer_app.protocol.outcome import Ended, Outcome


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
def server():
    """Yields its location, and a function that connects a node and sends its request."""
    nodes = []
    with network.listen([0], loopback=True) as listener:
        location = ServerLocation("127.0.0.1", (network.port_of(listener),))
        thread = threading.Thread(target=RendezvousServer(listener, "job", 60).serve, daemon=True)
        thread.start()

        def arrive(request):
            node = client.connect(lambda: location, "job", time.monotonic() + 30, print)
            node.channel.socket = Counting(node.channel.socket)
            nodes.append(node)
            node.send(request)
            return node

        try:
            yield location, arrive
        finally:
            for node in nodes:
                node.channel.close()
            thread.join(10)
    assert not thread.is_alive()


def reply(node):
    while not isinstance(message := node.receive(30), Reply):
        pass
    return message.value


@contextmanager
def joined(count):
    """Yields the clients of a job whose roll call is over."""
    with server() as (_, arrive):
        nodes = [arrive(join_request(index, count)) for index in range(count)]
        for node in nodes:
            reply(node)
        yield nodes


def on_each_node(*calls):
    """Makes each call with one node's `Rounds`, all at once. Returns their values, or the outcomes that end them."""

    def attempt(call, rounds):
        try:
            return call(rounds)
        except Ended as ended:
            return ended.outcome

    with joined(len(calls)) as nodes, ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(attempt, calls, [Rounds(node, node is nodes[0]) for node in nodes]))


def traffic(count):
    config = config_of("").raw
    with server() as (_, arrive):
        nodes = [arrive(join_request(index, count, config=config)) for index in reversed(range(count))]
        assert [reply(node)["node"] for node in nodes] == list(reversed(range(count)))
        for kind in "agree", "share", "collect":
            for node in nodes:
                node.send(RoundValue(kind, "the devices", "4 GPU ranks"))
            for node in nodes:
                reply(node)
        return sum(node.channel.socket.bytes for node in nodes)


def test_traffic_grows_no_faster_than_the_nodes():
    few, many = traffic(16), traffic(256)
    print(f"bytes per node: {few // 16} of 16, {many // 256} of 256")
    assert many / 256 < 1.25 * few / 16


def test_strangers_and_strays_do_not_end_a_job():
    with server() as (location, arrive):
        unasked = [frame(Halt(None)).encode(), frame(join_request(7, 2)).encode()]
        for noise in b"GET / HTTP/1.1\r\n\r\n", b'{"card": 1}\n', b"[]\n", *unasked:
            with socket.create_connection((location.address, location.ports[0])) as stranger:
                stranger.sendall(noise)
        with pytest.raises(client.Unreachable, match="another program or job answers there"):
            client.connect(lambda: location, "other", time.monotonic() + 0.3, print)
        nodes = [arrive(join_request(index, 2)) for index in range(2)]
        assert [reply(node)["nodes"] for node in nodes] == [2, 2]
        with pytest.raises(Ended, match="another job is running"):
            reply(arrive(join_request(1, 2)))
        nodes[1].send(RoundValue("share", "a sign", None))
        assert nodes[0].exchange(RoundValue("share", "a sign", "alive")) == "alive"


def test_a_latecomer_hears_why_the_job_ended():
    with server() as (_, arrive):
        for node in [arrive(join_request(index, 3, config={"seed": index})) for index in range(2)]:
            with pytest.raises(Ended, match="seed is 0 on node 0"):
                reply(node)
        with pytest.raises(Ended, match="seed is 0 on node 0"):
            reply(arrive(join_request(2, 3)))


def test_each_kind_of_round_gives_each_node_its_answer():
    task = TrainTask("run", checkpoint="last.ckpt")
    out_of_memory = Outcome("failed", "full", "memory", result=OutOfMemory(3, evaluating=False))

    def script(number, outcome):
        return lambda rounds: [
            rounds.share("the task", lambda: task if number == 1 else 1 / 0, as_type=TrainTask),
            rounds.collect("the numbers", number),
            rounds.maximum("the largest", number),
            rounds.finish_ranks("training", outcome),
        ]

    first, second = on_each_node(script(1, Outcome("failed", "reset", "peer")), script(2, out_of_memory))
    assert first == [task, [1, 2], 2, out_of_memory]
    assert second == [task, [], 2, out_of_memory]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rounds: rounds.share("the port", lambda: 2), "share('the port')"),
        (lambda rounds: rounds.maximum("the step", 2), "maximum('the step')"),
        (lambda rounds: rounds.finish_ranks("TrainTask", Outcome("finished")), "done('TrainTask')"),
    ],
)
def test_nodes_that_fall_out_of_step_fail_by_name(call, words):
    for outcome in on_each_node(lambda rounds: rounds.share("the step", lambda: 1), call):
        assert outcome.exit_status == 1 and not outcome.retryable
        assert f"node 0 (host0) is at share('the step'), but node 1 (host1) is at {words}." in outcome.error


def test_nodes_with_other_devices_are_refused():
    outcomes = on_each_node(
        lambda rounds: rounds.agree_on_devices("2 GPU ranks"), lambda rounds: rounds.agree_on_devices("1 CPU ranks")
    )
    for outcome in outcomes:
        assert outcome.status == "refused"
        assert "node 0 (host0) has 2 GPU ranks, but node 1 (host1) has 1 CPU ranks." in outcome.error


def test_a_failure_outlasts_the_node_that_found_it():
    with joined(2) as (first, second):
        second.halt(Outcome("failed", "rank 1 raised ValueError", "exception"))
        assert isinstance(first.receive(30), Halt)
        second.channel.close()
        with pytest.raises(Ended, match=r"rank 1 raised ValueError\nThen node 1 \(host1\) died"):
            reply(first)
