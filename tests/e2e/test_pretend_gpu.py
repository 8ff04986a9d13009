"""The GPU path, through the real command line, on the pretend device of tests/pretend."""

import pytest

from tests import pretend
from tests.oracle import Plain, arguments, layout

pytestmark = pretend.needed


@pytest.mark.parametrize("shape", ["1a3", "2a2"])
def test_the_plain_loops_weights(app, shape):
    task = {"size": 53, "batch": 13, "tokens": 9, "schedule": "cosine"}
    run = pretend.train(app, *arguments(**task), *layout(shape))
    assert "on pretend" in run.said
    assert Plain(**task).gap(run) < 1e-9
