"""Exit statuses, and which outcome explains the others."""

import pytest

from trainer_app.errors import Failed, Refused
from trainer_app.protocol.outcome import Ended, Outcome, worst


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Failed("no"), 1),
        (Refused("no"), 2),
        (Ended(Outcome("stopped")), 0),
        (Ended(Outcome("stopped", signal=15)), 143),
        (Ended(Outcome("finished", signal=15)), 0),
    ],
)
def test_the_exit_status(error, status):
    assert Outcome.of(error).exit_status == status


def test_an_end_is_not_caught_as_a_failure():
    assert not issubclass(Ended, Failed)


def test_the_first_root_cause_explains_the_others():
    first, second = Outcome("failed", "first", "exception"), Outcome("failed", "second", "exception")
    assert worst([Outcome("finished"), Outcome("failed", "reset", "peer"), first, second]) is first
