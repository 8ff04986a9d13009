"""command=doctor and command=verify on GPUs."""

import re

import pytest

from tests.gpu.target import BACKEND, ON_GPU, end_rehearsal
from tests.harness import COMMAND
from tests.oracle import layout

pytestmark = pytest.mark.gpu


def test_doctor(app):
    said = app.shell(*COMMAND, "command=doctor", "launcher.timeout=100", ON_GPU, "trainer.devices=auto").wait().out
    print(said)
    assert f"over {BACKEND}" in said
    end_rehearsal("the list of GPUs")
    assert re.search(r"GPU 0: .* free", said)


@pytest.mark.parametrize("deterministic", [False, True])
def test_verify(app, deterministic):
    said = app.run("command=verify", ON_GPU, f"trainer.deterministic={deterministic}", *layout("1a2")).out
    if not deterministic:
        end_rehearsal("kernels that are not deterministic")
    assert ("bit for bit" in said) == deterministic
