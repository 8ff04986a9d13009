"""Each row runs its sides in turn, several times over, and prints each side's median and range.

A ratio is the median of the ratios within a turn, so that a slow minute of the machine falls on both sides.
"""

import argparse
import functools
import re
import statistics
import subprocess
import sys

from sides import OURS, environment, measure, ours, peer, seconds

CALIBRATE = """
import time, torch, work
def step(width):
    net, batch = work.network(width), (torch.randn(32, 64), torch.zeros(32).long())
    optimizer, times = work.optimizer(net), []
    for _ in range(9):
        started = time.perf_counter()
        optimizer.zero_grad(); work.loss(net, batch).backward(); optimizer.step()
        times.append(time.perf_counter() - started)
    return sorted(times)[4] * 1000
widths = [128, 160, 192, 224, 256, 320, 384, 512, 640, 768, 896, 1024, 1280]
passes = [{width: step(width) for width in widths} for _ in range(3)]
for goal in 2, 20:
    print(min(widths, key=lambda width: abs(min(found[width] for found in passes) - goal)))
"""


@functools.cache
def widths():
    """Of the networks whose bare forward, backward and optimizer step take 2 ms and 20 ms here."""
    found = subprocess.run([sys.executable, "-c", CALIBRATE], env=environment(), capture_output=True, check=True)
    return dict(zip((2, 20), map(int, found.stdout.split()), strict=True))


def turns(repeats, sides):
    results = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            results[name].append(side())
    return results


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def show(title, unit, results, read, *pairs):
    values = {name: [read(each) for each in found] for name, found in results.items()}
    print(f"\n{title}")
    for name, found in values.items():
        print(f"  {name:<28} {spread(found)} {unit}")
    for a, b in pairs:
        print(
            f"  {f'{a} / {b}':<28} {spread([x / y for x, y in zip(values[a], values[b], strict=True)])} ×", flush=True
        )


def against(ranks, steps, warm, width, *more):
    commands = {"ours": ours(ranks, steps, *more)} | {
        name: peer(name, ranks) for name in ("stock", "plain", "accelerate")
    }
    return {name: functools.partial(measure, command, steps, warm, width=width) for name, command in commands.items()}


PEERS = ("ours", "stock"), ("ours", "plain"), ("ours", "accelerate")


def step(repeats):
    for model, steps in (2, 600), (20, 180):
        for ranks in 1, 2:
            results = turns(repeats, against(ranks, steps, 30, widths()[model]))
            show(f"A step of a {model} ms model, {ranks} rank(s)", "ms", results, lambda t: t.step * 1000, *PEERS)


def start(repeats):
    sides = against(4, 5, 0, widths()[2], "trainer.accumulate_grad_batches=1", "data.num_workers=0")
    sides["ours, both auto"] = functools.partial(measure, ours(4, 5), 5, width=widths()[2])
    results = turns(repeats, sides)
    show("Four ranks to their first step", "s", results, lambda t: t.first_step, *PEERS, ("ours, both auto", "ours"))
    show("Memory of four ranks (PSS)", "MB", results, lambda t: t.pss / 2**20, *PEERS)
    search = functools.partial(measure, ours(4, 5), 5, width=widths()[2], fits=5)
    found = turns(repeats, {"memory search": search})
    show(
        "The search after running out of memory", "s", found, lambda t: float(re.search(r"found in (\S+) s", t.said)[1])
    )


def answer(repeats):
    commands = {
        "plan": [*OURS, "command=plan"],
        "mistyped key": [*OURS, "data.batch_size=8"],
        "import torch": [sys.executable, "-c", "import torch"],
    }
    results = turns(repeats, {name: functools.partial(seconds, command) for name, command in commands.items()})
    show("Answers without torch", "s", results, float, ("plan", "import torch"), ("mistyped key", "import torch"))


def workers(repeats):
    for data, steps in ("cheap", 600), ("CPU-heavy", 120), ("I/O-bound", 200):
        sides = {
            str(n): functools.partial(
                measure, ours(1, steps, f"data.num_workers={n}"), steps, 40, width=widths()[2], data=data
            )
            for n in ("auto", 0, 1, 2, 4, 16)
        }
        results = turns(repeats, sides)
        best = min(list(results)[1:], key=lambda name: statistics.median(each.step for each in results[name]))
        chosen = re.search(r"(\d+) workers?", results["auto"][0].said)[1]
        show(
            f"Workers on {data} samples (auto chose {chosen})",
            "samples/s",
            results,
            lambda t: 32 / t.step,
            ("auto", best),
        )


def save(repeats):
    every, steps = 250, 1000
    settings = {"width": widths()[20], "ballast": 10**9, "save_every": every}
    commands = {"ours": ours(1, steps, f"checkpoint.every_n_steps={every}"), "stock (blocking)": peer("stock", 1)}
    results = turns(
        repeats, {name: functools.partial(measure, c, steps, 50, **settings) for name, c in commands.items()}
    )
    show("Training lost to each 1 GB checkpoint", "s", results, lambda t: t.pause(every), tuple(commands))


def scale(repeats):
    sizes = {"base": (10**6, 1000), "10× samples": (10**7, 1000), "10× steps": (10**6, 10_000)}
    sides = {
        name: functools.partial(measure, ours(1, steps), steps, 50, width=widths()[2], samples=samples)
        for name, (samples, steps) in sizes.items()
    }
    results, pairs = turns(repeats, sides), [(name, "base") for name in list(sizes)[1:]]
    show("A step, as the run grows", "ms", results, lambda t: t.step * 1000, *pairs)
    show("Memory (PSS), as the run grows", "MB", results, lambda t: t.pss / 2**20, *pairs)


def gpu(repeats, device="cuda", shape=None, steps=100):
    shape = shape or {"layers": 12, "width": 768, "heads": 12, "context": 1024}
    command = [*OURS, "trainer=gpu", f"trainer.accelerator={device}", "trainer.compile=true", "data.path=text"]
    command += ["model._target_=module.TimedGPT", *(f"model.{key}={value}" for key, value in shape.items())]
    command += ["model.sample_bytes=0", "data.global_batch_size=32", f"trainer.max_steps={steps}"]
    commands = {"ours": [*command, "model.lr=6e-4", "+trainer.limit_val_batches=0"], "plain": peer("compiled", 1)}
    sides = {
        name: functools.partial(measure, c, steps, steps // 5, gpt=shape, device=device) for name, c in commands.items()
    }
    tokens = 32 * shape["context"]
    show(
        f"GPT, bf16, compiled, on {device}",
        "tokens/s",
        turns(repeats, sides),
        lambda t: tokens / t.step,
        tuple(commands),
    )


def gpu_rehearsal(repeats):
    """The GPU row's code with a tiny model on the CPU. It shows that the row runs, and nothing about speed."""
    gpu(repeats, "cpu", {"layers": 1, "width": 32, "heads": 2, "context": 16}, steps=20)


ROWS = {row.__name__: row for row in (answer, start, step, workers, save, scale, gpu, gpu_rehearsal)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all but the GPU's")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    for name in options.rows or [name for name in ROWS if not name.startswith("gpu")]:
        ROWS[name](options.repeats)
