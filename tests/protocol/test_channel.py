"""The framing of messages, and their way through JSON."""

import math
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_app.protocol import messages
from trainer_app.protocol.channel import BrokenFrame, Channel, FrameReader, Noise, frame
from trainer_app.protocol.console import Event, Progress, Text
from trainer_app.protocol.outcome import Outcome

RESULTS = [
    messages.TrainResult(3, 24, {"loss": -math.inf}, saved=False),
    messages.MicrobatchFound(0),
    messages.EvaluateResult({"loss": 0.1}, 10, 3),
    messages.PredictResult(7),
    messages.OutOfMemory(3, evaluating=True),
    messages.RunSummary(3, {"loss": None}),
    messages.JobSubmitted(),
]


def delivered(message):
    (received,) = FrameReader(type(message)).feed(frame(message).encode())
    return received


@pytest.mark.parametrize("result", [*RESULTS, None])
def test_an_outcome_keeps_the_type_of_its_result(result):
    assert delivered(Outcome("finished", result=result)) == Outcome("finished", result=result)


def test_a_metric_that_is_nan_stays_nan():
    assert math.isnan(delivered(messages.LatestMetrics({"loss": math.nan})).metrics["loss"])


def test_a_path_that_is_not_utf_8_arrives():
    assert delivered(messages.TrainTask("run-\udcff")).folder == "run-\udcff"
    assert delivered(messages.LatestMetrics({"\udcff": 1.0})).metrics == {"\udcff": 1.0}


@given(st.text(), st.integers(1, 50))
def test_messages_arrive_whole_however_the_stream_is_cut(text, size):
    sent = [Text("stdout", text + "\n\x1etrainer_app {}"), Progress(1, None, text)]
    data = "".join(map(frame, sent)).encode()
    reader = FrameReader(Event)
    assert [item for start in range(0, len(data), size) for item in reader.feed(data[start : start + size])] == sent


def test_other_output_on_the_stream_is_kept_apart():
    data = "Welcome!\n\nno newline" + frame(Text("line", "hello"))
    assert FrameReader(Event).feed(data.encode()) == [Noise("Welcome!"), Noise("no newline"), Text("line", "hello")]


@pytest.mark.parametrize(
    "line",
    [
        frame(Outcome("finished")),
        frame(Progress("one", None, "")),
        frame(Text("shout", "")),
        frame([]),
        frame(Text("line", "cut short"))[:-9] + "\n",
    ],
)
def test_a_frame_without_an_accepted_message_closes_a_channel(line):
    sender, receiver = socket.socketpair()
    with sender, receiver:
        channel = Channel(receiver, Event)
        sender.sendall(line.encode())
        assert channel.receive() == []
        assert not channel.open and isinstance(channel.unreadable, BrokenFrame)


def test_a_peer_that_is_gone_shows_when_receiving_and_not_when_sending():
    gone, remaining = socket.socketpair()
    gone.close()
    with remaining:
        channel = Channel(remaining, Event)
        channel.send(Text("line", "anyone?"))
        assert channel.open
        assert channel.receive() == []
        assert not channel.open and channel.unreadable is None
