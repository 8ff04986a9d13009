"""scripts/gpu, as far as it can be run without a GPU or a network."""

import json
import os
import re
import signal
import sys
import venv
import zipfile
from pathlib import Path

import packaging
import pytest

from tests.harness import ROOT, until

SCRIPT = ROOT / "scripts" / "gpu"
FAULTY = """
import os, subprocess, time, pytest
pytestmark = pytest.mark.gpu
def test_fails():
    assert "planted" == "fault"
@pytest.mark.timeout(1)
def test_hangs():
    subprocess.Popen(["sleep", "1000"], cwd={folder!r}, start_new_session=True)
    time.sleep(1000)
def test_crashes():
    os._exit(1)
def test_passes():
    pass
@pytest.mark.gpu(alone=True)
def test_is_cut_off():
    time.sleep(1000)
"""


def start(app, *arguments, python=sys.executable, **env):
    return app.shell(SCRIPT, *arguments, env={"PYTHON": python, "PYTHONPATH": None, **env})


def statuses(path):
    rows = re.findall(r"^\| ([a-z ]+) \| \d+ \| `(?:.*::)?(.*)` \|$", path.read_text(), re.MULTILINE)
    return {name: status for status, name in rows}


def make_wheel(folder, name, version, *needs):
    stem = f"{name.replace('-', '_')}-{version}"
    facts = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(["Metadata-Version: 2.1", *facts, ""]))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")


def test_what_is_missing_is_named_with_the_command_that_gets_it(app):
    venv.create(app.cwd / "bare", symlinks=True)
    [packages] = app.cwd.glob("bare/lib/python*/site-packages")
    (packages / "packaging").symlink_to(Path(packaging.__file__).parent)
    said = start(app, python=app.cwd / "bare/bin/python").wait(2).err
    assert "hydra-core" in said and "pytest-timeout" in said and "wandb" not in said
    assert f"scripts/gpu --download wheels --python-version 3.{sys.version_info.minor}" in said


def test_earlier_results_are_not_overwritten(app):
    (app.cwd / "results.md").write_text("figures")
    assert "results.md exists" in start(app, "--results=results.md").wait(2).err
    assert (app.cwd / "results.md").read_text() == "figures"


@pytest.mark.slow
def test_only_the_wheels_that_the_other_machine_lacks_are_downloaded(app):
    index = app.cwd / "index"
    index.mkdir()
    make_wheel(index, "msgspec", "1.0", "torch", "old-only; python_version < '3.11'", "unasked; extra == 'more'")
    make_wheel(index, "old-only", "1.0")
    frozen = json.loads(app.shell(sys.executable, "-m", "pip", "list", "--format=json").wait().out)
    lines = [each["name"] for each in frozen if each["name"] != "msgspec"]
    (app.cwd / "frozen").write_text("\n".join(["# a comment", *lines, "msgspec==0.1"]))
    command = "--download=wheels", "--installed=frozen", "--python-version=3.10"
    start(app, *command, PIP_NO_INDEX=1, PIP_FIND_LINKS=index).wait()
    assert sorted(path.name.partition("-")[0] for path in (app.cwd / "wheels").iterdir()) == ["msgspec", "old_only"]


@pytest.mark.slow
def test_a_failure_a_hang_and_a_stop_lose_no_other_result(app):
    (app.cwd / "test_faulty.py").write_text(FAULTY.format(folder=str(app.cwd)))
    results = app.cwd / "results.md"
    started = start(app, "--rehearse", "--results=results.md", "test_faulty.py")
    until(lambda: results.exists() and statuses(results).get("test_is_cut_off") == "running", 120, every=0.2)
    os.kill(started.pid, signal.SIGTERM)
    started.wait(143)
    expected = {"test_fails": "failed", "test_hangs": "failed", "test_crashes": "failed", "test_passes": "passed"}
    assert expected.items() <= statuses(results).items()
    assert "assert 'planted' == 'fault'" in results.read_text()
    assert "was cut off" in results.read_text()


@pytest.mark.slow
def test_the_rehearsal(app):
    """Every file is collected, and a few tests of each stage are run. test_benchmark.py runs the benchmark's row."""
    chosen = "-k 'smoke or 1a3 or bf16-mixed-False or real_memory'"
    start(app, "--rehearse", "--results=results.md", "smoke", "tests", PYTEST_ADDOPTS=chosen).wait(seconds=230)
    found = statuses(app.cwd / "results.md")
    assert list(found)[:4] == ["test_train", "test_stop", "test_resume", "test_evaluate"]
    assert found["test_real_memory_decides_the_microbatch"] == "passed"
    assert "- torch: 2." in (app.cwd / "results.md").read_text()
