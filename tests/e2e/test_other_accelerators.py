"""trainer.accelerator=mps and xpu, on a pretend device that lacks what they lack."""

import pytest
import torch

from tests import pretend
from tests.oracle import Plain, arguments, layout

IN_FLOAT32 = "trainer.precision=32-true"


@pytest.fixture
def mac(app):
    return pretend.machine(app, kind="mps", gpus=1, float64=False, pinnable=0)


@pytest.mark.parametrize(("kind", "fix"), [("mps", "Apple silicon"), ("xpu", "Intel's driver")])
def test_an_absent_device_is_refused(app, kind, fix):
    if torch.get_device_module(kind).is_available():
        pytest.skip("this machine has one")
    message = app.refused(*arguments(), f"trainer.accelerator={kind}")
    assert f"needs 1 {kind} device" in message
    assert fix in message


@pretend.needed
@pytest.mark.slow
def test_mps_trains_resumes_and_evaluates_without_float64_pinning_or_a_process_group(mac):
    task = [*arguments(model="on_device.ScoresOnBothSides"), "trainer.accelerator=mps", IN_FLOAT32, *layout("1a2")]
    mac.train(*task, env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    run = mac.train(*task)
    assert ("on pretend" in run.said, "trainer.accelerator=mps is untested" in run.said) == (True, True)
    assert Plain().gap(run) < 1e-5
    mac.run("command=evaluate", "run_dir=run", "trainer.accelerator=mps")
    assert run.json("evaluate-val")["metrics"]["val/loss"] == pytest.approx(Plain().val_loss, abs=1e-5)


@pretend.needed
@pytest.mark.parametrize(
    ("more", "words"),
    [([], "needs float64"), ([IN_FLOAT32, "trainer.devices=2"], "needs 2 mps devices")],
)
def test_what_mps_lacks_is_refused(mac, more, words):
    assert words in mac.refused(*arguments(), "trainer.accelerator=mps", *more)


@pretend.needed
@pytest.mark.slow
def test_auto_does_not_choose_mps(mac):
    assert "on cpu" in mac.train(*arguments(epochs=1)).said


@pretend.needed
@pytest.mark.slow
def test_xpu_trains_on_two_ranks_with_its_backend_and_on_one_without(app):
    task = [*arguments(), "trainer.accelerator=xpu"]
    assert Plain().gap(pretend.machine(app, kind="xpu").train(*task, *layout("2"), into="two")) < 1e-9
    without_xccl = pretend.machine(app, kind="xpu", has_backend=False)
    assert Plain().gap(without_xccl.train(*task, into="one")) < 1e-9
    assert "no backend that connects" in without_xccl.refused(*task, *layout("2"))
