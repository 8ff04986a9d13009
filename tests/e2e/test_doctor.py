"""command=doctor on one machine. tests/cluster/test_doctor.py plants the faults that need a network."""

import os
import re
import signal
import socket
import time

import pytest
import torch

from tests.harness import COMMAND, ROOT

DOCTOR = ["command=doctor", "launcher.timeout=100"]


def by_hand(nodes=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = [*DOCTOR, f"trainer.num_nodes={nodes}", "launcher.master_addr=127.0.0.1", f"launcher.master_port={port}"]
    return [[*job, f"launcher.node_rank={number}"] for number in range(nodes)]


def package(folder, name, source):
    """A folder for PYTHONPATH, in which `name` is that source."""
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def test_a_healthy_job_passes_and_leaves_nothing(app):
    said = app.run(*DOCTOR, "trainer.num_nodes=2", "trainer.devices=2", "launcher=local", "run_dir=a/b").out
    for node in range(2):
        assert re.search(rf"node {node} +{socket.gethostname()} · \d+ GPUs? · \d+ cores? · .* of shared memory", said)
    assert f"torch {torch.__version__.partition('+')[0]}" in said
    assert said.count("(127.0.0.1) · a/b is writable, shared with node 0") == 1
    assert re.search(r"4 ranks over gloo · latency [\d.]+ ms · bus bandwidth [\d.]+ [MG]B/s", said)
    assert said.endswith("result   no fault\n")
    assert not list(app.cwd.iterdir())


def test_it_needs_neither_lightning_nor_the_model(app, tmp_path):
    env = package(tmp_path / "site", "pytorch_lightning", "raise SystemExit('Lightning was imported')")
    said = app.shell(*COMMAND, *DOCTOR, "model=custom", "model._target_=no.Such", env=env).wait().out
    assert "1 rank over gloo" in said


@pytest.mark.slow
def test_a_torch_that_takes_too_long_to_import_is_not_waited_for(app, tmp_path):
    env, started = package(tmp_path / "site", "torch", "import time; time.sleep(100)"), time.monotonic()
    said = app.shell(*COMMAND, *DOCTOR, "launcher.timeout=8", "trainer.num_nodes=2", "launcher=local", env=env).wait(1)
    assert time.monotonic() - started < 8
    assert re.search(r"no time to check (the ports, )?the all-reduce within 8 s", said.err)
    assert "outputs is writable" in said.out


def test_a_node_that_never_answers_is_named_in_time(app):
    nodes = [app.start(*node, "launcher.timeout=6") for node in by_hand(3)[::2]]
    started = time.monotonic()  # not before: the harness's first start imports Lightning
    assert "node 1 did not join" in nodes[0].wait(1).err
    nodes[1].wait(1)
    assert time.monotonic() - started < 6


@pytest.mark.slow
def test_a_node_that_freezes_is_named_in_time(app):
    jobs = [[*node, "launcher.timeout=10"] for node in by_hand(3)]
    first, frozen = app.start(*jobs[0]), app.start(*jobs[1])
    started = time.monotonic()
    first.wait_for("waiting for node 2")
    os.kill(frozen.pid, signal.SIGSTOP)
    try:
        for node in first, app.start(*jobs[2]):
            assert re.search(r"node 1 \S+ does not answer", node.wait(1).err)
        assert time.monotonic() - started < 10
    finally:
        os.kill(frozen.pid, signal.SIGKILL)


def test_a_folder_that_is_not_shared_is_a_note(app):
    nodes = [app.start(*node, f"run_dir=own{number}") for number, node in enumerate(by_hand())]
    assert re.search(r"note +node 1 \(.*\): own1 is not shared", nodes[0].wait().out)
    nodes[1].wait()


def test_every_fault_is_named_at_once_with_its_node_and_its_fix(app, tmp_path):
    (other := tmp_path / "site" / "torch-1.0.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
    (app.cwd / "file").touch()
    first, second = by_hand()
    env = {"PYTHONPATH": f"{other.parent}{os.pathsep}{ROOT}"}
    nodes = app.start(*first), app.shell(*COMMAND, *second, "run_dir=file/run", "launcher.interface=absent9", env=env)
    for node in nodes:
        said = " ".join(node.wait(1).err.split())
        assert re.search(r"node 1 \S+ mismatched versions: torch is 1.0, but \S+ on node 0", said)
        assert re.search(r"node 1 \S+ cannot write to file/run .*Not a directory.* Give a run_dir", said)
        assert re.search(r"node 1 \S+ wrong interface: launcher.interface=absent9.* Set launcher.interface=lo", said)
    assert "result   3 faults" in nodes[0].out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpus_that_are_not_there_are_a_fault(app):
    assert "trainer.accelerator=cpu" in app.run(*DOCTOR, "trainer.accelerator=gpu", expect=1).err
