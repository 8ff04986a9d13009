"""Each row runs its sides in turn, several times over, and prints each side's median and range.

A ratio is the median of the ratios within a turn, so that a slow minute of the machine falls on both sides.
"""

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from race import race
from sides import HERE, LIMIT, OURS, STEPS, Side, environment, ours, peer

PEERS = "stock", "plain", "accelerate"
WIDTHS = []
AGAINST_PEERS = [("ours", name) for name in PEERS]


def printed(script, *arguments):
    command = [sys.executable, str(HERE / script), *arguments]
    return subprocess.run(
        command, env=environment(), stdout=subprocess.PIPE, timeout=LIMIT, check=True
    ).stdout


def widths():
    """Of the networks whose bare forward, backward and optimizer step take 2 ms and 20 ms here."""
    if not WIDTHS:
        WIDTHS.extend(map(int, printed("calibrate.py", "2", "20").split()))
    return dict(zip((2, 20), WIDTHS, strict=True))


def turns(repeats, sides, measure):
    """Runs one side at a time. `measure` takes it while it runs."""
    results = [{} for _ in range(repeats)]
    for turn in results:
        for name, side in sides.items():
            with side:
                turn[name] = measure(side)
    return results


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def show(title, unit, results, read, pairs=()):
    values = {name: [read(turn[name]) for turn in results] for name in results[0]}
    print(f"\n{title}")
    for name, found in values.items():
        print(f"  {name:<28} {spread(found)} {unit}")
    for a, b in pairs:
        print(
            f"  {f'{a} / {b}':<28} {spread([x / y for x, y in zip(values[a], values[b], strict=True)])} ×"
        )
    sys.stdout.flush()


def with_peers(ranks, width, *more):
    commands = {"ours": ours(ranks, *more)} | {name: peer(name, ranks) for name in PEERS}
    return {name: Side(command, width=width) for name, command in commands.items()}


def step(repeats):
    for model in 2, 20:
        for ranks in 1, 2:
            sides = with_peers(ranks, widths()[model])
            sides["the bare model"] = Side(peer("bare", 1), width=widths()[model])
            results = [race(sides) for _ in range(repeats)]
            title = f"A step of a {model} ms model (width {widths()[model]}), {ranks} rank(s)"
            show(title, "ms", results, lambda seconds: seconds * 1000, AGAINST_PEERS)


def terminal(repeats):
    """Off a terminal, stock Lightning draws no progress bar."""
    commands = {"ours": ours(1), "stock": peer("stock", 1)}
    sides = {
        name: Side(command, terminal=True, width=widths()[2]) for name, command in commands.items()
    }
    title = f"A step of a 2 ms model (width {widths()[2]}), 1 rank, on a terminal"
    show(
        title,
        "ms",
        [race(sides) for _ in range(repeats)],
        lambda seconds: seconds * 1000,
        [tuple(sides)],
    )


def start(repeats):
    sides = with_peers(4, widths()[2], "trainer.accumulate_grad_batches=1", "data.num_workers=0")
    sides["ours, both auto"] = Side(ours(4), width=widths()[2])
    results = turns(
        repeats, sides, lambda side: (side.reach(5)[0] - side.started, side.pss() / 2**20)
    )
    show(
        "Four ranks to their first step",
        "s",
        results,
        lambda t: t[0],
        [*AGAINST_PEERS, ("ours, both auto", "ours")],
    )
    show("Memory of four ranks (PSS)", "MB", results, lambda t: t[1], AGAINST_PEERS)

    def searched(side):
        side.reach(5)
        return float(re.search(r"found in (\S+) s", side.said)[1])

    results = turns(repeats, {"microbatch": Side(ours(4), width=widths()[2], fits=5)}, searched)
    results = [turn | {"workers": printed("probe.py")} for turn in results]
    show("The two probes; memory is searched only after it ran out", "s", results, float)


def sweep(repeats):
    sides = {"one run": Side(ours(1), width=widths()[2])}
    for jobs in 50, 10_000:
        sides[f"{jobs:,} jobs"] = Side(
            ours(1, f"seed=range({jobs})", "--multirun"), width=widths()[2]
        )
    results = turns(repeats, sides, lambda side: side.reach(1)[0] - side.started)
    show(
        "A sweep to its first step",
        "s",
        results,
        float,
        [("50 jobs", "one run"), ("10,000 jobs", "one run")],
    )


def answer(repeats):
    def seconds(command):
        started = time.perf_counter()
        subprocess.run(command, env=environment(), capture_output=True, timeout=LIMIT, check=False)
        return time.perf_counter() - started

    commands = {
        "plan": [*OURS, "command=plan"],
        "mistyped key": [*OURS, "data.batch_size=8"],
        "import torch": [sys.executable, "-c", "import torch"],
    }
    results = [
        {name: seconds(command) for name, command in commands.items()} for _ in range(repeats)
    ]
    show(
        "Answers without torch",
        "s",
        results,
        float,
        [("plan", "import torch"), ("mistyped key", "import torch")],
    )


def workers(repeats):
    counts = ["0", "1", "2", "4", "8", "16", "32"]
    for data in "cheap", "CPU-heavy", "I/O-bound":
        sides = {
            n: Side(ours(1, f"data.num_workers={n}"), width=widths()[2], data=data)
            for n in ["auto", *counts]
        }
        with sides["auto"] as auto:
            auto.reach(5)
            chosen = re.search(r"\d+ workers? per rank.*", auto.said)[0]
        results = [race(sides, warm=100) for _ in range(repeats)]
        best = min(counts, key=lambda name: statistics.median(turn[name] for turn in results))
        show(
            f"{data} samples: {chosen}",
            "samples/s",
            results,
            lambda seconds: 32 / seconds,
            [("auto", best)],
        )


def save(repeats):
    every, saves = 400, 3
    settings = {"width": widths()[20], "ballast": 10**9, "save_every": every}
    commands = {"ours": ours(1, f"checkpoint.every_n_steps={every}"), "stock": peer("stock", 1)}

    def excess(side):
        """The seconds beyond a usual step: in the steps that save, and in all, shared out among the saves."""
        steps = np.diff(side.reach(every * (saves + 1)))
        beyond = steps - np.median(steps)
        return beyond[every - 1 :: every], beyond[1:].sum() / saves

    results = turns(
        repeats, {name: Side(command, **settings) for name, command in commands.items()}, excess
    )
    pairs = [tuple(commands)]
    show("Training paused by the first 1 GB checkpoint", "s", results, lambda t: t[0][0], pairs)
    show("Training paused by a later one", "s", results, lambda t: t[0][1:].mean(), pairs)
    show(
        "Training lost to each, with the steps that its background work slows",
        "s",
        results,
        lambda t: t[1],
        pairs,
    )


def replicas(repeats):
    every, saves = 400, 2
    command = ours(2, "model._target_=module.TimedChecks", f"checkpoint.every_n_steps={every}")
    commands = {"checked": command, "unchecked": [*command, "trainer.check_replicas=false"]}

    def times(side):
        """The seconds of the whole run, and those of its checks."""
        ticks = side.reach(every * saves + 5)
        return ticks[-1] - ticks[0], sum(map(float, re.findall(r"compared in (\S+) s", side.said)))

    results = turns(
        repeats, {name: Side(each, width=widths()[20]) for name, each in commands.items()}, times
    )
    show(
        f"{saves} × {every} steps and a save, on 2 ranks",
        "s",
        results,
        lambda t: t[0],
        [tuple(commands)],
    )
    show("The share of that spent comparing replicas", "%", results, lambda t: 100 * t[1] / t[0])


def scale(repeats):
    steps = 1000
    sides = {
        "base": Side(ours(1), width=widths()[2]),
        "10× samples": Side(ours(1), width=widths()[2], samples=10**7),
    }
    sides["10× steps"], pairs = (
        Side(ours(1), width=widths()[2]),
        [("10× samples", "base"), ("10× steps", "base")],
    )
    done = {"base": steps, "10× samples": steps, "10× steps": 10 * steps}
    results = [race(sides, warm=done) for _ in range(repeats)]
    show("A step, as the run grows", "ms", results, lambda t: t * 1000, pairs)
    results = [{} for _ in range(repeats)]
    for turn in results:
        for name, side in sides.items():
            with side:
                side.reach(done[name])
                turn[name] = side.pss()
    show("Memory (PSS), as the run grows", "MB", results, lambda t: t / 2**20, pairs)


def gpu(repeats, device="cuda", shape=None, steps=100):
    shape = shape or {"layers": 12, "width": 768, "heads": 12, "context": 1024}
    warm, tokens = steps // 5, 32 * shape["context"]
    with tempfile.NamedTemporaryFile() as text:
        text.write(os.urandom(2 * steps * tokens))
        text.flush()
        command = [
            *OURS,
            "trainer=gpu",
            f"trainer.accelerator={device}",
            "trainer.compile=true",
            f"data.path={text.name}",
        ]
        command += [
            "model._target_=module.TimedGPT",
            *(f"model.{key}={value}" for key, value in shape.items()),
        ]
        command += ["data.global_batch_size=32", f"trainer.max_steps={STEPS}", "model.lr=6e-4"]
        commands = {
            "ours": [*command, "+trainer.limit_val_batches=0"],
            "plain": peer("compiled", 1),
        }
        settings = {"gpt": shape, "device": device, "text": text.name, "synchronize": [warm, steps]}
        sides = {name: Side(command, **settings) for name, command in commands.items()}
        results = turns(repeats, sides, lambda side: np.diff(side.reach(steps)[warm - 1 :]).mean())
    show(
        f"GPT, bf16, compiled, on {device}",
        "tokens/s",
        results,
        lambda seconds: tokens / seconds,
        [tuple(commands)],
    )


def gpu_rehearsal(repeats):
    """The GPU row's code with a tiny model on the CPU. It shows that the row runs, and nothing about speed."""
    gpu(repeats, "cpu", {"layers": 1, "width": 32, "heads": 2, "context": 16}, steps=20)


ROWS = {
    row.__name__: row
    for row in (
        answer,
        start,
        sweep,
        step,
        terminal,
        workers,
        save,
        replicas,
        scale,
        gpu,
        gpu_rehearsal,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"any of {', '.join(ROWS)}; default: all but the GPU's",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--widths", type=int, nargs=2, default=[], help="of the two models; default: measured"
    )
    options = parser.parse_args()
    WIDTHS.extend(options.widths)
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the sides are ended too
    for name in options.rows or [name for name in ROWS if not name.startswith("gpu")]:
        ROWS[name](options.repeats)
