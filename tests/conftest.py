import functools
import os
import signal
import tempfile

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import pytest

from tests.gpu.target import REHEARSAL
from tests.harness import App


def pytest_configure(config):
    """Lets Ctrl-C reach the processes of tests. A script that starts pytest with `&` has SIGINT ignored."""
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        signal.signal(signal.SIGINT, signal.default_int_handler)
        prepared_samples = tempfile.TemporaryDirectory()  # which stay out of the user's own cache
        config.add_cleanup(prepared_samples.cleanup)
        os.environ["HF_ASSETS_CACHE"] = prepared_samples.name


def pytest_terminal_summary(terminalreporter, config):
    if "not cluster" in config.option.markexpr:
        terminalreporter.write_line(
            "Skipped here: the tests on Slurm, Open MPI and sshd (-m cluster), and the long ones (-m slow)."
        )


def pytest_runtest_setup(item):
    markers = list(item.iter_markers("gpu"))
    if markers and not REHEARSAL:
        import torch

        needed = max(marker.kwargs.get("devices", 1) for marker in markers)
        if torch.cuda.device_count() < needed:
            pytest.skip("needs a CUDA device" if needed == 1 else f"needs {needed} CUDA devices")


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """On a machine with GPUs, only the tests that ask for them see them."""
    if REHEARSAL or not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def app(tmp_path):
    """The command line, in a clean folder. A process that outlives the test fails it."""
    with App(tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
def module_app(tmp_path_factory):
    """For runs that several tests compare against."""
    with App(tmp_path_factory.mktemp("shared")) as made:
        made.env = functools.partial(made.env, CUDA_VISIBLE_DEVICES="")
        yield made
