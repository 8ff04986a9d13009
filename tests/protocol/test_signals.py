"""What a process makes of the signals that it gets."""

import signal

import pytest

from trainer_app.protocol.signals import Interrupted, StopRequests


def test_only_the_first_signal_interrupts_and_a_second_ctrl_c_ends_at_once():
    requests = StopRequests()
    with pytest.raises(Interrupted):
        requests.record(signal.SIGINT)
    assert not requests.at_once
    requests.record(signal.SIGINT)
    assert requests.at_once


def test_a_warning_of_a_requeue_does_not_interrupt():
    requests = StopRequests()
    requests.record(signal.SIGUSR2)
    assert requests.number == signal.SIGUSR2


def test_a_signal_is_only_recorded_while_there_is_work_to_save():
    requests = StopRequests()
    requests.stop_interrupting()
    requests.record(signal.SIGTERM)
    assert (requests.number, requests.at_once) == (signal.SIGTERM, False)
