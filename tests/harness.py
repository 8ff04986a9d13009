"""Runs the real command line in real processes.

`run` and `start` fork it from a server that has imported Lightning once. `shell` starts any command afresh.
"""

import csv
import gc
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trainer_app.__main__ import run as run_command_line

ROOT = Path(__file__).parent.parent
PROJECT = ROOT / "tests" / "project"  # a user's own code
COMMAND = [sys.executable, "-m", "trainer_app"]
LIMIT = 120

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(
    [
        "pytest",
        "msgspec",
        "torch.distributed.checkpoint",
        "trainer_app.commands.command_line",
        "trainer_app.training.fit",
        "trainer_app.training.inference",
    ]
)


def _forked(function, arguments, cwd, env, out, err):
    gc.freeze()  # a collection would copy the pages of all that the server has imported
    os.setsid()
    if niceness := os.nice(0):  # Linux may share the CPU by session, and gives a new one the usual priority
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(niceness))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, str(PROJECT))
    for fd, path in (1, out), (2, err):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), fd)
    sys.argv[:] = ["trainer_app"]
    sys.exit(function(*arguments))


def until(condition, seconds=60, what="the condition", every=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come true in {seconds} s"
        time.sleep(every)
    return value


class Started:
    def __init__(self, pid, poll, out, err):
        self.pid, self._poll, self._out, self._err = pid, poll, out, err

    code = property(lambda self: self._poll())
    out = property(lambda self: self._out.read_text(errors="replace"))
    err = property(lambda self: self._err.read_text(errors="replace"))
    text = property(lambda self: self.out + self.err)

    def wait(self, expect=0, seconds=LIMIT):
        """Checks the exit status, unless `expect` is None."""
        with suppress(AssertionError):
            until(lambda: self.code is not None, seconds)
        assert self.code is not None, f"still running after {seconds} s:\n{self.text}"
        assert expect is None or self.code == expect, f"exit status {self.code}, not {expect}:\n{self.text}"
        return self

    def wait_for(self, words, seconds=60):
        with suppress(AssertionError):
            until(lambda: words in self.text or self.code is not None, seconds)
        assert words in self.text, f"{words!r} is not in:\n{self.text}"
        return self


class Run:
    """A run folder."""

    def __init__(self, path):
        self.path = Path(path)

    def json(self, name):
        return json.loads((self.path / f"{name}.json").read_text())

    result = property(lambda self: self.json("result"))
    plan = property(lambda self: self.json("plan"))

    def checkpoint(self, name="last"):
        from tests.checkpoint_files import load

        return load(self.path / "checkpoints" / f"{name}.ckpt")

    @property
    def weights(self):
        import torch

        return torch.cat([tensor.double().flatten() for tensor in self.checkpoint()["state_dict"].values()])

    @property
    def rows(self):
        with open(self.path / "metrics.csv", newline="") as file:
            return list(csv.DictReader(file))

    def curve(self, name):
        return {int(row["step"]): float(row[name]) for row in self.rows if row.get(name)}


class App:
    def __init__(self, folder):
        self.cwd = folder / "work"
        self.cwd.mkdir()
        self._folder, self._numbers = folder, itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(AssertionError):
            until(lambda: not self.processes(), 10)
        left = self.processes()
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        assert not left, f"left running: {left}"

    def processes(self):
        """All that work in this test's folder."""
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if Path(process.info["cwd"] or "/").is_relative_to(self._folder) and process.pid != os.getpid()
        ]

    def env(self, **more):
        """Without what would make the command think that a launcher started it, or that this is a cluster."""
        outside = ("SLURM", "OMPI_", "PMIX_", "PMI_", "PALS_", "TORCHELASTIC_", "PET_")
        outside += ("RANK", "WORLD_SIZE", "NODE_RANK", "MASTER_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(outside)}
        env |= {"PYTHONPATH": os.pathsep.join(map(str, (PROJECT, ROOT))), **more}
        return {name: str(value) for name, value in env.items() if value is not None}

    def _files(self):
        number = next(self._numbers)
        files = [self._folder / f"{number}.{name}" for name in ("out", "err")]
        for file in files:
            file.touch()
        return files

    def start(self, *arguments, env=None, cwd=None):
        return self.call(run_command_line, list(map(str, arguments)), env=env, cwd=cwd)

    def call(self, function, *arguments, env=None, cwd=None):
        """Starts a process that calls an importable function, and exits with what that returns."""
        files = self._files()
        work = (function, arguments, cwd or self.cwd, self.env(**env or {}), *files)
        process = _server.Process(target=_forked, args=work)
        process.start()
        return Started(process.pid, lambda: process.exitcode, *files)

    def run(self, *arguments, expect=0, seconds=LIMIT, **options):
        return self.start(*arguments, **options).wait(expect, seconds)

    def shell(self, *command, env=None, cwd=None):
        files = self._files()
        with open(files[0], "a") as out, open(files[1], "a") as err:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd or self.cwd,
                env=self.env(**env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        return Started(process.pid, process.poll, *files)

    def train(self, *arguments, into="run", **options):
        """Runs with `run_dir=into`, and returns that folder. Its `said` is the command's output."""
        started = self.run(*arguments, f"run_dir={into}", **options)
        run = self[into]
        run.said = started.text
        return run

    def refused(self, *arguments, **options):
        """The one message of a command that must exit 2 and leave nothing behind."""
        before = sorted(self.cwd.rglob("*"))
        started = self.run(*arguments, expect=2, **options)
        assert "Traceback" not in started.text, started.text
        assert started.err.count("error: ") == 1, started.text
        assert [path for path in sorted(self.cwd.rglob("*")) if "__pycache__" not in path.parts] == [
            path for path in before if "__pycache__" not in path.parts
        ]
        return " ".join(started.err.split())

    def __getitem__(self, name):
        return Run(self.cwd / name)
