"""The command of each side, and a side while it runs, in processes and a folder of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

HERE = Path(__file__).resolve().parent
OURS = [sys.executable, "-m", "trainer_app"]
STEPS = 10**6  # no side gets there: it is ended once it has been measured
LIMIT = 600  # seconds


def environment(**settings):
    variables = {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TERM": "xterm",
        "COLUMNS": "120",
        "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent.parent)]),
        "BENCHMARK": json.dumps({"steps": STEPS, **settings}),
    }
    return os.environ | variables


def ours(ranks, *more):
    task = [
        "model=custom",
        "model._target_=module.Net",
        "data=custom",
        "+data.train_dataset._target_=work.Samples",
    ]
    layout = [
        "trainer.accelerator=cpu",
        f"trainer.devices={ranks}",
        f"data.global_batch_size={32 * ranks}",
    ]
    return [*OURS, *task, *layout, f"trainer.max_steps={STEPS}", *more]


def peer(name, ranks):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    launcher = torchrun if name in ("plain", "accelerate") else []
    return [sys.executable, *launcher, str(HERE / "peers.py"), name, str(ranks)]


def terminal(path):
    """Opens one, whose screen is copied to `path`."""
    screen, end = os.openpty()

    def copy():
        with suppress(OSError), open(screen, "rb", 0) as shown, open(path, "wb", 0) as file:
            shutil.copyfileobj(shown, file)

    threading.Thread(target=copy, daemon=True).start()
    return open(end, "w")


class Side:
    """Starts on entry, and is ended with all that it started on exit. `settings` are for `work.py`."""

    def __init__(self, command, terminal=False, **settings):
        self.command, self.terminal, self.settings = command, terminal, settings

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self._clock = np.memmap(self.folder / "clock", np.float64, "w+", shape=STEPS + 1)
        self.started = time.monotonic()
        with (
            terminal(self.folder / "said")
            if self.terminal
            else open(self.folder / "said", "w") as said
        ):
            options = {
                "cwd": self.folder,
                "env": environment(**self.settings),
                "stdin": subprocess.DEVNULL,
            }
            self._process = psutil.Popen(self.command, stdout=said, stderr=said, **options)
        return self

    def __exit__(self, *exception):
        family = self.family()
        each(family, psutil.Process.kill)
        self._process.wait()
        self._folder.cleanup()

    @property
    def said(self):
        return (self.folder / "said").read_text(errors="replace")

    @property
    def ticks(self):
        """When each step so far began, on rank 0."""
        return np.array(self._clock[1 : 1 + int(self._clock[0])])

    def family(self):
        with suppress(psutil.Error):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def pss(self):
        return sum(process.memory_full_info().pss for process in self.family())

    def has_begun(self, steps):
        if self._process.poll() is not None or time.monotonic() - self.started > LIMIT:
            sys.exit(f"{' '.join(self.command)} failed after {len(self.ticks)} steps:\n{self.said}")
        return self._clock[0] >= steps

    def reach(self, steps):
        while not self.has_begun(steps):
            time.sleep(0.05)
        return self.ticks[:steps]


def each(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
