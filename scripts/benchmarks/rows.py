"""The benchmark's rows. Each measures a few sides and prints its figures."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
from commands import (
    BATCH_PER_RANK,
    MAX_STEPS,
    TIMEOUT_SECONDS,
    TRAINER_APP,
    app_command,
    environment,
    on_two_nodes,
    output_of,
    peer_command,
    script_command,
    with_heap_settings,
)
from measuring import interleaved_step_ms, one_at_a_time, show
from sides import RunningSide, Side

PEERS = ("stock", "plain", "accelerate", "bare")
MODEL_MS = (2, 20)


@dataclass
class Options:
    """What the command line chose."""

    repeats: int
    peers: list[str]
    given_widths: list[int] | None

    @cached_property
    def widths(self) -> dict[int, int]:
        """Returns the widths of the networks whose bare step takes 2 ms and 20 ms, by that time."""
        widths = self.given_widths
        if widths is None:
            command = with_heap_settings(script_command("calibrate.py", *map(str, MODEL_MS)))
            widths = [int(line) for line in output_of(command).split()]
        return dict(zip(MODEL_MS, widths, strict=True))

    @property
    def trainer_peers(self) -> list[str]:
        """Returns the chosen peers that load data and can run on several ranks."""
        return [name for name in self.peers if name != "bare"]

    @property
    def peer_ratios(self) -> list[tuple[str, str]]:
        """Returns the pairs of sides that compare trainer_app with each of those peers."""
        return [("ours", name) for name in self.trainer_peers]


def _app_and_peers(options: Options, ranks: int, width: int, *overrides: str) -> dict[str, Side]:
    sides = {"ours": Side(app_command(ranks, *overrides), width=width)}
    for name in options.trainer_peers:
        sides[name] = Side(peer_command(name, ranks), width=width)
    return sides


def step(options: Options) -> None:
    """Times a step of both models on one and two ranks, beside the peers."""
    for model_ms, width in options.widths.items():
        for ranks in 1, 2:
            sides = _app_and_peers(options, ranks, width)
            if "bare" in options.peers:
                sides["the bare model"] = Side(peer_command("bare", 1), width=width)
            results = interleaved_step_ms(sides, options.repeats)
            title = f"A step of a {model_ms} ms model (width {width}), {ranks} rank(s)"
            show(title, "ms", results, options.peer_ratios)


def patches(options: Options) -> None:
    """Times the 2 ms step without each of the things that exist only to save time."""
    width = options.widths[2]
    modules = ["OrdinaryGlooThreads", "NumbersOverGloo"]
    sides = {"ours": Side(app_command(2), width=width)}
    for name in modules:
        sides[name] = Side(app_command(2, f"model._target_=unpatched.{name}"), width=width)
    results = interleaved_step_ms(sides, options.repeats)
    title = f"A step of a 2 ms model (width {width}), 2 ranks, less one patch"
    show(title, "ms", results, [("ours", name) for name in modules])


def _accumulating(ranks: int, model: str, *overrides: str) -> list[str]:
    """Returns the command for a step of four full microbatches on each rank."""
    batch = f"data.global_batch_size={4 * ranks * BATCH_PER_RANK}"
    accumulation = "trainer.accumulate_grad_batches=4"
    return app_command(ranks, f"model._target_=module.{model}", batch, accumulation, *overrides)


def fixed(options: Options) -> None:
    """Times fixed microbatches beside the same split with auto, on a model with BatchNorm."""
    for model_ms, width in options.widths.items():
        for ranks in 1, 2:
            setting = f"data.microbatches_per_step={4 * ranks}"
            sides = {
                "fixed": Side(_accumulating(ranks, "WithBatchNorm", setting), width=width),
                "auto": Side(_accumulating(ranks, "WithBatchNorm"), width=width),
            }
            results = interleaved_step_ms(sides, options.repeats)
            title = f"Four microbatches of a {model_ms} ms model on each of {ranks} rank(s)"
            show(title, "ms", results, [("fixed", "auto")])


def whole(options: Options) -> None:
    """Times a step on the user's own batches, beside stock Lightning."""
    width = options.widths[2]
    own_loader = [
        "model._target_=module.OwnBatches",
        "data.train_dataset=null",
        "data.global_batch_size=auto",
    ]
    for ranks in 1, 2:
        sides = {
            "ours": Side(app_command(ranks, *own_loader), width=width),
            "stock": Side(peer_command("stock_own_batches", ranks), width=width),
        }
        results = interleaved_step_ms(sides, options.repeats)
        title = f"A step of a 2 ms model on whole batches, {ranks} rank(s)"
        show(title, "ms", results, [("ours", "stock")])


def contrastive(options: Options) -> None:
    """Times a loss over the global batch, beside the same loss over each microbatch."""
    width = options.widths[20]
    for ranks in 1, 2:
        sides = {
            "global": Side(_accumulating(ranks, "GlobalNegatives"), width=width),
            "plain": Side(_accumulating(ranks, "InBatchNegatives"), width=width),
        }
        results = interleaved_step_ms(sides, options.repeats)
        title = f"Four microbatches of a 20 ms model on each of {ranks} rank(s), contrastive"
        show(title, "ms", results, [("global", "plain")])


def overlap(options: Options) -> None:
    """Times a step on two nodes with a slow link, of a model whose last layer runs first.

    With one bucket, nothing travels until the backward pass is over. That side shows what losing
    the overlap would cost.
    """
    megabits = 500
    shape = {"width": 512, "layers": 12, "wait": 0.02}  # A layer is 1 MB, and travels for 17 ms.
    ours = app_command(
        1,
        "model._target_=module.RegisteredBackwards",
        "trainer.num_nodes=2",
        f"data.global_batch_size={2 * BATCH_PER_RANK}",
        "trainer.bucket_cap_mb=1",
    )
    plain = on_two_nodes(peer_command("plain_node", 2), megabits)
    sides = {
        "ours": Side(on_two_nodes(ours, megabits), **shape),
        "plain": Side(plain, **shape, bucket_cap_mb=1),
        "one bucket": Side(plain, **shape, bucket_cap_mb=100),
    }
    results = interleaved_step_ms(sides, options.repeats, dict.fromkeys(sides, 6))
    title = f"A step on 2 nodes at {megabits} Mbit/s, of a model whose last layer runs first"
    show(title, "ms", results, [("ours", "plain"), ("one bucket", "plain")])


def terminal(options: Options) -> None:
    """Times a step on a terminal, since stock Lightning draws its progress bar only there."""
    width = options.widths[2]
    sides = {
        "ours": Side(app_command(1), terminal=True, width=width),
        "stock": Side(peer_command("stock", 1), terminal=True, width=width),
    }
    results = interleaved_step_ms(sides, options.repeats)
    title = f"A step of a 2 ms model (width {width}), 1 rank, on a terminal"
    show(title, "ms", results, [("ours", "stock")])


@dataclass
class StartCost:
    """The time from the command to the first step, and the memory a few steps later."""

    seconds: float
    memory_mb: float


def start(options: Options) -> None:
    """Measures the start and the memory of four ranks, and what the two `auto` probes add."""

    def start_cost(side: RunningSide) -> StartCost:
        first_step_time = side.wait_for_steps(5)[0]
        return StartCost(first_step_time - side.start_time, side.memory_mb())

    def search_seconds(side: RunningSide) -> float:
        side.wait_for_steps(5)
        return float(re.findall(r"found in (\S+) s", side.output)[0])

    width = options.widths[2]
    no_probes = ["trainer.accumulate_grad_batches=1", "data.num_workers=0"]
    sides = _app_and_peers(options, 4, width, *no_probes)
    sides["ours, both auto"] = Side(app_command(4), width=width)
    costs = one_at_a_time(sides, start_cost, options.repeats)
    ratios = [*options.peer_ratios, ("ours, both auto", "ours")]
    show("Four ranks to their first step", "s", costs, ratios, attrgetter("seconds"))
    show("Memory of four ranks (PSS)", "MB", costs, options.peer_ratios, attrgetter("memory_mb"))

    sides = {"microbatch": Side(app_command(4), width=width, fits=5)}
    probes = one_at_a_time(sides, search_seconds, options.repeats)
    for repeat in probes:
        repeat["workers"] = float(output_of(script_command("probe.py")))
    show("The two probes; memory is searched only after it ran out", "s", probes)


def sweep(options: Options) -> None:
    """Times a small and a large sweep to their first step, beside a single run."""

    def seconds_to_first_step(side: RunningSide) -> float:
        return side.wait_for_steps(1)[0] - side.start_time

    width = options.widths[2]
    sides = {"one run": Side(app_command(1), width=width)}
    for jobs in 50, 10_000:
        command = app_command(1, f"seed=range({jobs})", "--multirun")
        sides[f"{jobs:,} jobs"] = Side(command, width=width)
    results = one_at_a_time(sides, seconds_to_first_step, options.repeats)
    ratios = [("50 jobs", "one run"), ("10,000 jobs", "one run")]
    show("A sweep to its first step", "s", results, ratios)


def answer(options: Options) -> None:
    """Times the commands that answer without torch, beside importing it."""

    def seconds(command: list[str]) -> float:
        start_time = time.perf_counter()
        subprocess.run(
            command, env=environment(), capture_output=True, timeout=TIMEOUT_SECONDS, check=False
        )
        return time.perf_counter() - start_time

    commands = {
        "plan": [*TRAINER_APP, "command=plan"],
        "mistyped key": [*TRAINER_APP, "data.batch_size=8"],
        "import torch": [sys.executable, "-c", "import torch"],
    }
    results = []
    for _ in range(options.repeats):
        results.append({name: seconds(command) for name, command in commands.items()})
    ratios = [("plan", "import torch"), ("mistyped key", "import torch")]
    show("Answers without torch", "s", results, ratios)


def workers(options: Options) -> None:
    """Compares `num_workers=auto` with the best fixed number, on three kinds of data."""

    def samples_per_second(step_ms: float) -> float:
        return 1000 * BATCH_PER_RANK / step_ms

    counts = ["0", "1", "2", "4", "8", "16", "32"]
    for data in "cheap", "CPU-heavy", "I/O-bound":
        sides = {}
        for count in ["auto", *counts]:
            command = app_command(1, f"data.num_workers={count}")
            sides[count] = Side(command, width=options.widths[2], data=data)
        with sides["auto"].start() as auto:
            auto.wait_for_steps(5)
            choice = re.findall(r"\d+ workers? per rank.*", auto.output)[0]
        results = interleaved_step_ms(sides, options.repeats, dict.fromkeys(sides, 100))
        best = min(counts, key=lambda count: statistics.median(repeat[count] for repeat in results))
        title = f"{data} samples: {choice}"
        show(title, "samples/s", results, [("auto", best)], samples_per_second)


@dataclass
class SaveCost:
    """The seconds beyond a usual step that checkpoints cost."""

    first_pause: float
    later_pause: float
    total_per_save: float  # This includes the steps that run beside a save's background work.


def save(options: Options) -> None:
    """Measures the training time that a 1 GB checkpoint costs, beside stock Lightning."""
    interval = 400
    saves = 3

    def save_cost(side: RunningSide) -> SaveCost:
        step_seconds = np.diff(side.wait_for_steps(interval * (saves + 1)))
        excess = step_seconds - np.median(step_seconds)
        pauses = excess[interval - 1 :: interval]
        return SaveCost(pauses[0], pauses[1:].mean(), excess[1:].sum() / saves)

    commands = {
        "ours": app_command(1, f"checkpoint.every_n_steps={interval}"),
        "stock": peer_command("stock", 1),
    }
    sides = {
        name: Side(command, width=options.widths[20], ballast=10**9, save_every=interval)
        for name, command in commands.items()
    }
    costs = one_at_a_time(sides, save_cost, options.repeats)
    titles = {
        "first_pause": "Training paused by the first 1 GB checkpoint",
        "later_pause": "Training paused by a later one",
        "total_per_save": "Training lost to each, with the steps that its background work slows",
    }
    for field, title in titles.items():
        show(title, "s", costs, [("ours", "stock")], attrgetter(field))


def resume(options: Options) -> None:
    """Compares the peak memory of a resumed run with a fresh one's, before either saves."""
    cases = {
        "a 400 MB checkpoint with AdamW's state, 1 rank": (1, {"width": 4096}),
        "the same, 2 ranks": (2, {"width": 4096}),
        "1 GB of weights that are not trained, 1 rank": (1, {"width": 256, "ballast": 10**9}),
    }

    def peak_memory_mb(side: RunningSide) -> float:
        side.wait_for_steps(5)
        return side.peak_memory_mb()

    for title, (ranks, settings) in cases.items():
        results = []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as folder:
                command = app_command(ranks, f"run_dir={folder}/run", "data.num_workers=0")
                with Side([*command, "trainer.max_steps=2"], **settings).start() as first:
                    first.wait_for_end()
                sides = {
                    "resumed": Side(command, **settings),
                    "fresh": Side(app_command(ranks, "data.num_workers=0"), **settings),
                }
                results += one_at_a_time(sides, peak_memory_mb, repeats=1)
        show(f"Peak memory (RSS) of a rank: {title}", "MB", results, [("resumed", "fresh")])


@dataclass
class CheckCost:
    """The duration of a run, and the share of it that was spent comparing replicas."""

    seconds: float
    percent: float


def replicas(options: Options) -> None:
    """Measures what `trainer.check_replicas` costs."""
    interval = 400
    saves = 2

    def check_cost(side: RunningSide) -> CheckCost:
        times = side.wait_for_steps(interval * saves + 5)
        seconds = times[-1] - times[0]
        check_seconds = sum(map(float, re.findall(r"compared in (\S+) s", side.output)))
        return CheckCost(seconds, 100 * check_seconds / seconds)

    width = options.widths[20]
    overrides = ["model._target_=module.TimedChecks", f"checkpoint.every_n_steps={interval}"]
    sides = {
        "checked": Side(app_command(2, *overrides), width=width),
        "unchecked": Side(app_command(2, *overrides, "trainer.check_replicas=false"), width=width),
    }
    costs = one_at_a_time(sides, check_cost, options.repeats)
    title = f"{saves} × {interval} steps and a save, on 2 ranks"
    show(title, "s", costs, [("checked", "unchecked")], attrgetter("seconds"))
    show("The share of that spent comparing replicas", "%", costs, value=attrgetter("percent"))


def scale(options: Options) -> None:
    """Measures the step and the memory with ten times the samples, or ten times the steps."""
    width = options.widths[2]
    sides = {
        "base": Side(app_command(1), width=width),
        "10× samples": Side(app_command(1), width=width, samples=10**7),
        "10× steps": Side(app_command(1), width=width),
    }
    steps = {"base": 1000, "10× samples": 1000, "10× steps": 10_000}
    ratios = [("10× samples", "base"), ("10× steps", "base")]
    show(
        "A step, as the run grows", "ms", interleaved_step_ms(sides, options.repeats, steps), ratios
    )

    def memory_mb(name: str) -> float:
        with sides[name].start() as running:
            running.wait_for_steps(steps[name])
            return running.memory_mb()

    results = []
    for _ in range(options.repeats):
        results.append({name: memory_mb(name) for name in sides})
    show("Memory (PSS), as the run grows", "MB", results, ratios)


def gpu(options: Options) -> None:
    """Compares the GPT recipe with a plain compiled loop on a GPU, at GPT-2 small's size."""
    shape = {"layers": 12, "width": 768, "heads": 12, "context": 1024}
    _compare_gpt(options, "cuda", shape, steps=100)


def gpu_rehearsal(options: Options) -> None:
    """Runs the GPU row's code with a tiny model on the CPU. It says nothing about speed."""
    shape = {"layers": 1, "width": 32, "heads": 2, "context": 16}
    _compare_gpt(options, "cpu", shape, steps=20)


def _compare_gpt(options: Options, device: str, shape: dict[str, int], steps: int) -> None:
    """Prints the tokens per second of the GPT recipe and of the plain compiled loop."""
    warmup_steps = steps // 5
    tokens_per_step = BATCH_PER_RANK * shape["context"]

    def tokens_per_second(side: RunningSide) -> float:
        times = side.wait_for_steps(steps)[warmup_steps - 1 :]
        return tokens_per_step / np.diff(times).mean()

    with tempfile.NamedTemporaryFile() as text:
        text.write(os.urandom(2 * steps * tokens_per_step))
        text.flush()
        recipe_command = [
            *TRAINER_APP,
            "trainer=gpu",
            f"trainer.accelerator={device}",
            "trainer.compile=true",
            f"data.path={text.name}",
            "model._target_=module.TimedGPT",
            *(f"model.{key}={value}" for key, value in shape.items()),
            f"data.global_batch_size={BATCH_PER_RANK}",
            f"trainer.max_steps={MAX_STEPS}",
            "model.lr=6e-4",
            "+trainer.limit_val_batches=0",
        ]
        commands = {"ours": recipe_command, "plain": peer_command("compiled", 1)}
        timed_steps = [warmup_steps, steps]
        sides = {
            name: Side(command, gpt=shape, device=device, text=text.name, synchronize=timed_steps)
            for name, command in commands.items()
        }
        results = one_at_a_time(sides, tokens_per_second, options.repeats)
    show(f"GPT, bf16, compiled, on {device}", "tokens/s", results, [("ours", "plain")])


CPU_ROWS = [answer, start, sweep, step, terminal, patches, workers, save, replicas, scale]
CPU_ROWS += [fixed, whole, contrastive, overlap, resume]
GPU_ROWS = [gpu, gpu_rehearsal]
