"""Runs the tests and the benchmark in processes of their own, each stage until a deadline."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dependencies import ROOT
from results import Check, Results

_TICK = 0.2
_TEST_SECONDS = 150  # More than the limit that tests put on a run, whose failure says more.
_STAGE_VARIABLE = "GPU_CHECK_STAGE"
_PYTEST_OPTIONS = [
    *("-m", "gpu"),
    *("-p", "xdist.plugin"),
    *("-p", "pytest_timeout"),
    *("-p", "tests.gpu.progress"),
    *("-p", "no:cacheprovider"),
    *("-c", str(ROOT / "pyproject.toml")),
    "--tb=short",
    "--continue-on-collection-errors",
    f"--timeout={_TEST_SECONDS}",
    "--timeout-method=thread",  # A signal would not interrupt a call into CUDA.
    "--max-worker-restart=100",
    "--maxschedchunk=1",
]


@dataclass(frozen=True)
class Ran:
    """How a command ended."""

    status: int | None  # None if it was ended at its deadline
    seconds: float
    output: str

    def as_check(self) -> Check:
        """Returns the command's own result."""
        names = {0: "passed", None: "cut off"}
        return Check(names.get(self.status, "failed"), self.seconds, self.output)


class _Events:
    """Follows the file to which tests/gpu/progress.py appends a line for each event."""

    def __init__(self, path: Path, results: Results) -> None:
        self.has_failure = False
        self._path = path
        self._results = results
        self._lines_read = 0
        path.touch()

    def record_new(self) -> None:
        """Puts the events since the last call into the results."""
        *lines, _unfinished = self._path.read_text().split("\n")
        for event in map(json.loads, lines[self._lines_read :]):
            self.has_failure |= event["status"] == "failed"
            self._results.record(event.pop("name"), Check(**event))
        self._lines_read = len(lines)


class Stages:
    """Runs stages with one Python, and records what they find. Deadlines are `time.monotonic`'s."""

    def __init__(self, python: Path, scratch: Path, results: Results, rehearsal: bool) -> None:
        self._python = python
        self._scratch = scratch
        self._results = results
        self._rehearsal = rehearsal

    def probe_machine(self, deadline: float) -> dict[str, str] | None:
        """Returns the versions and the devices, or records why torch could not tell them."""
        ran = self._run([str(Path(__file__).with_name("machine.py"))], deadline)
        if ran.status != 0:
            self._results.record("importing torch", ran.as_check())
            return None
        [line] = [line for line in ran.output.splitlines() if line.startswith('{"commit"')]
        return json.loads(line)

    def run_tests(
        self, stage: str, paths: list[str], jobs: int, deadline: float, alone: bool = False
    ) -> bool:
        """Runs the GPU tests among `paths` that need the GPU `alone`, or else the others.

        It leaves out those that have a result, and returns whether the time was enough. A test that
        crashes or hangs costs only its worker process, which pytest-xdist replaces.
        """
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "decided").write_text(json.dumps(self._results.decided))
        arguments = ["-m", "pytest", *paths, *_PYTEST_OPTIONS]
        arguments += [f"--numprocesses={jobs}", f"--progress={folder}"]
        if alone:
            arguments.append("--alone")

        self._results.record(stage, Check())
        events = _Events(folder / "events", self._results)
        ran = self._run(arguments, deadline, events.record_new)
        events.record_new()
        for name, check in list(self._results.checks.items()):
            if check.status == "running":
                self._results.record(name, Check("cut off"))

        # Pytest exits with 5 if there was no test. With 1, the failures have rows of their own.
        if ran.status in (0, 5) or (ran.status == 1 and events.has_failure):
            del self._results.checks[stage]
        else:
            self._results.record(stage, ran.as_check())
        return ran.status is not None

    def run_benchmark(self, number: int, deadline: float) -> Ran:
        """Runs the benchmark's GPU row once. It gives figures only at its end."""
        row = "gpu_rehearsal" if self._rehearsal else "gpu"
        name = f"benchmark {row}, run {number}"
        self._results.record(name, Check("running"))
        script = ROOT / "scripts" / "benchmarks" / "main.py"
        ran = self._run([str(script), row, "--repeats=1"], deadline)
        self._results.record(name, ran.as_check())
        if ran.status == 0:
            print(ran.output.strip(), flush=True)
        return ran

    def _run(
        self, arguments: list[str], deadline: float, meanwhile: Callable[[], None] = lambda: None
    ) -> Ran:
        """Runs Python with the arguments, and then ends all that it has started."""
        started = time.monotonic()
        folder = tempfile.mkdtemp(dir=self._scratch, prefix="")
        output = Path(folder, "output")
        with open(output, "w") as file:
            process = subprocess.Popen(
                [self._python, *arguments],
                cwd=ROOT,
                env=self._environment(folder),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                meanwhile()
                time.sleep(_TICK)
        finally:
            _end_processes(folder)
            process.wait()
        return Ran(status, time.monotonic() - started, output.read_text(errors="replace"))

    def _environment(self, folder: str) -> dict[str, str]:
        # A launcher's variables would make each run take itself for a part of that job.
        launchers = ("SLURM", "OMPI_", "PMI", "PET_", "TORCHELASTIC_", "MASTER_")
        launchers += ("RANK", "WORLD_SIZE", "NODE_RANK", "LOCAL_")
        variables = {
            name: value for name, value in os.environ.items() if not name.startswith(launchers)
        }
        variables.pop("PYTHONPATH", None)  # The environment has its folders, behind the wheels.
        variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(self._scratch / "compiled"))
        return variables | {
            _STAGE_VARIABLE: folder,
            "GPU_REHEARSAL": str(int(self._rehearsal)),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": folder,
        }


def _end_processes(folder: str) -> None:
    """Kills a stage's processes. An inherited variable marks them, also once they are orphans."""
    mark = os.fsencode(f"{_STAGE_VARIABLE}={folder}")
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark in (path / "environ").read_bytes().split(b"\0"):
                os.kill(int(path.name), signal.SIGKILL)
