"""Runs one side once, in a process and a folder of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
OURS = [sys.executable, "-m", "trainer_app"]
LIMIT = 600


@dataclass
class Timing:
    started: float
    ticks: list
    pss: int
    warm: int
    said: str

    @property
    def first_step(self):
        return self.ticks[0] - self.started

    @property
    def step(self):
        """The mean, so that what happens only now and then, such as logging, is in it."""
        return (self.ticks[-1] - self.ticks[self.warm]) / (len(self.ticks) - 1 - self.warm)

    def pause(self, every):
        """Seconds per save that the steps from the first save on took beyond a usual step before it."""
        usual = statistics.mean(
            b - a for a, b in zip(self.ticks[self.warm :], self.ticks[self.warm + 1 : every], strict=False)
        )
        after = self.ticks[every - 1 :]
        return (after[-1] - after[0] - usual * (len(after) - 1)) / ((len(self.ticks) - 1) // every)


def environment(**settings):
    path = os.pathsep.join([str(HERE), str(HERE.parent.parent)])
    variables = {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": path,
        "BENCHMARK": json.dumps(settings),
    }
    return os.environ | variables


def ours(ranks, steps, *more):
    task = ["model=custom", "model._target_=module.Net", "data=custom", "+data.train_dataset._target_=work.Samples"]
    layout = ["trainer.accelerator=cpu", f"trainer.devices={ranks}", f"data.global_batch_size={32 * ranks}"]
    return [*OURS, *task, *layout, f"trainer.max_steps={steps}", *more]


def peer(name, ranks):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [
        sys.executable,
        *(torchrun if name in ("plain", "accelerate") else []),
        str(HERE / "peers.py"),
        name,
        str(ranks),
    ]


def measure(command, steps, warm=0, env=None, **settings):
    with tempfile.TemporaryDirectory() as folder:
        if "gpt" in settings:
            Path(folder, "text").write_bytes(os.urandom(2 * steps * 32 * settings["gpt"]["context"]))
        variables = environment(steps=steps, warm=warm, parent=os.getpid(), **settings) | (env or {})
        started = time.time()
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=LIMIT)
        if not (clock := Path(folder, "clock.json")).exists():
            sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return Timing(started, warm=warm, said=done.stdout, **json.loads(clock.read_text()))


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, env=environment(), capture_output=True, timeout=LIMIT, check=False)
    return time.perf_counter() - started
