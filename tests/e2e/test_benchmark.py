import re
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_the_gpu_row_runs_on_a_tiny_model(app):
    command = ROOT / "scripts" / "benchmark", "gpu_rehearsal", "--repeats=1"
    said = app.shell(*command, env={"PYTHON": sys.executable, "TMPDIR": app.cwd}).wait(seconds=450).out
    assert float(re.search(r"ours / plain +(\S+)", said)[1]) > 0


@pytest.mark.slow
def test_the_script_that_times_the_worker_probe_runs(app):
    said = app.shell(sys.executable, ROOT / "scripts" / "benchmarks" / "probe.py").wait().out
    assert float(said) > 0
