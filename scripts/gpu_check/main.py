"""Checks this product on a GPU: a smoke test, then the GPU tests, then the benchmark's GPU row.

It needs Linux and a Python with torch, installs nothing, and uses no network. It exits with 1 if
a check failed or there was no time for it, and with 2 if it could not begin.
"""

import argparse
import math
import os
import platform
import shlex
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

try:
    import dependencies
except ModuleNotFoundError as error:
    print(f"error: {error}.\nRun: {sys.executable} -m pip install packaging", file=sys.stderr)
    sys.exit(2)
from dependencies import ROOT, Lacking
from packaging.requirements import Requirement
from results import Check, Results
from stages import Stages

PARTS = ("smoke", "tests", "benchmark")
SMOKE_TEST = ROOT / "tests" / "gpu" / "test_smoke.py"
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# How the time is divided. What a stage does not use goes to those after it.
_SMOKE_SHARE = 3
_TESTS_SHARE = 6
_ALONE_SHARE = 2
_BENCHMARK_SHARE = 5
_SHORTEST_STAGE = 10  # seconds, below which pytest would hardly have started
_BENCHMARK_RUNS = 3


def parse_arguments() -> argparse.Namespace:
    """Returns the command line's arguments, or exits if they are wrong."""
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="smoke, tests, benchmark or FILE[::TEST]")
    add("--rehearse", action="store_true", help="run on the CPU all that can run there")
    add("--wheels", type=Path, metavar="FOLDER", help="take missing packages from this folder")
    add("--results", type=Path, metavar="FILE", help="default: outputs/gpu-TIME.md")
    add("--minutes", type=float, default=9, help="end within this time; default: 9")
    add("--jobs", type=int, help="tests at a time; default: one for every 3 cores, up to 6")
    add = parser.add_argument_group("on a machine with a network").add_argument
    add("--download", type=Path, metavar="FOLDER", help="only fill a folder for --wheels")
    add("--python-version", default=THIS_PYTHON, metavar="3.N", help="of the GPU's machine")
    add("--machine", default=platform.machine(), help="its processor, such as x86_64")
    add("--installed", type=Path, metavar="FILE", help="its `pip freeze`; default: Lightning")
    arguments = parser.parse_args()

    for part in arguments.parts:
        if part not in PARTS and not Path(part.partition("::")[0]).exists():
            parser.error(f"{part} is neither a test file nor one of {', '.join(PARTS)}")
    if not 0 < arguments.minutes < math.inf or (arguments.jobs is not None and arguments.jobs < 1):
        parser.error("--minutes and --jobs must be positive numbers")
    if arguments.wheels and not arguments.wheels.is_dir():
        parser.error(f"{arguments.wheels} is not a folder; make it with --download")
    results = arguments.results
    if results and results.exists() and not (results.is_file() and results.stat().st_size == 0):
        parser.error(f"{results} exists; give --results a new name")
    return arguments


def download(arguments: argparse.Namespace) -> None:
    """Fills a folder with the wheels that the GPU's machine lacks."""
    installed = dependencies.WITH_LIGHTNING
    if arguments.installed:
        installed = dependencies.installed_by_list(arguments.installed)
    folder = arguments.download
    wheels = dependencies.download(folder, installed, arguments.python_version, arguments.machine)
    size = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    print(f"{len(wheels)} wheels, {size:.1f} MiB.")
    print(f"Take them along, and run: scripts/gpu --wheels {shlex.quote(str(folder))}")


def wheels_to_add(folder: Path | None) -> list[Path]:
    """Returns the wheels that this Python needs, or raises how to get those that are not there."""
    installed = dependencies.installed_here()

    def get_wheel(requirement: Requirement) -> Path:
        if folder and (wheel := dependencies.find_wheel(folder, requirement)):
            return wheel
        unmet = [
            each for each in dependencies.required() if not dependencies.is_met(each, installed)
        ]
        problem = f"{sys.executable} lacks {', '.join(map(str, unmet))}"
        if folder:
            problem = f"{folder} has no wheel of {requirement} for this Python"
        command = "scripts/gpu --download wheels"
        command += f" --python-version {THIS_PYTHON} --machine {platform.machine()}"
        if not installed.keys() >= dependencies.WITH_LIGHTNING.keys():
            command += " --installed FILE\nFILE is to hold what `pip freeze` prints here."
        raise Lacking(
            f"{problem}.\nOn this or any machine with a network, run:\n  {command}\n"
            "Then add `--wheels wheels` here. That installs nothing, and leaves torch as it is."
        )

    return dependencies.missing_wheels(installed, get_wheel, {})


def test_paths(parts: list[str]) -> list[str]:
    """Returns the tests that the parts name, apart from the smoke test.

    Only tests/gpu is collected, since other tests import packages that may be missing.
    """
    paths = [os.path.abspath(part) for part in parts if part not in PARTS]
    if "tests" in parts:
        files = sorted(SMOKE_TEST.parent.rglob("test_*.py"))
        paths += [str(file) for file in files if file != SMOKE_TEST]
    return paths


def check(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Finds out what the machine has, runs the parts, and returns whether all went well."""
    deadline = time.monotonic() + 60 * arguments.minutes
    python = dependencies.make_environment(scratch / "python", wheels_to_add(arguments.wheels))
    path = arguments.results or ROOT / "outputs" / time.strftime("gpu-%Y-%m-%d_%H-%M-%S.md")
    title = "Checks on a GPU"
    if arguments.rehearse:
        title = "A rehearsal on the CPU, which says nothing about GPUs"
    results = Results(path.absolute(), title)
    stages = Stages(python, scratch, results, arguments.rehearse)

    facts = stages.probe_machine(deadline)
    if facts is None:
        raise Lacking(f"torch did not start, or could not list the GPUs. See {results.path}")
    results.describe_machine(facts)
    if facts["GPUs"] == "none" and not arguments.rehearse:
        results.record("finding a GPU", Check("failed"))
        results.finish()
        raise Lacking(
            f"scripts/gpu needs a CUDA device, and torch {facts['torch']} finds none.\n"
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU with --rehearse."
        )

    run_parts(arguments, stages, deadline)
    results.finish()
    return results.all_good


def run_parts(arguments: argparse.Namespace, stages: Stages, deadline: float) -> None:
    """Gives each stage its share of the time, so that a slow one does not cost the later ones.

    What is left then goes to the tests that were cut off, and last to repeats of the benchmark.
    """
    parts = arguments.parts or list(PARTS)
    jobs = arguments.jobs or min(max(len(os.sched_getaffinity(0)) // 3, 1), 6)
    planned = []
    if "smoke" in parts:
        smoke = partial(stages.run_tests, "the smoke test", [str(SMOKE_TEST)], 1)
        planned.append((_SMOKE_SHARE, smoke))
    if paths := test_paths(parts):
        together = partial(stages.run_tests, "the tests", paths, jobs)
        alone = partial(stages.run_tests, "the tests that run alone", paths, 1, alone=True)
        planned += [(_TESTS_SHARE, together), (_ALONE_SHARE, alone)]

    shares_left = sum(share for share, _ in planned)
    if "benchmark" in parts:
        shares_left += _BENCHMARK_SHARE
    cut_off = []
    for share, run in planned:
        now = time.monotonic()
        if not run(now + (deadline - now) * share / shares_left):
            cut_off.append(run)
        shares_left -= share

    benchmark = None
    if "benchmark" in parts:
        benchmark = stages.run_benchmark(1, deadline)
    for run in cut_off:
        if deadline - time.monotonic() > _SHORTEST_STAGE:
            run(deadline)
    for number in range(2, _BENCHMARK_RUNS + 1):
        if arguments.rehearse or benchmark is None or benchmark.status != 0:
            return
        if deadline - time.monotonic() < 1.25 * benchmark.seconds:
            return
        benchmark = stages.run_benchmark(number, deadline)


def main() -> int:
    """Does what the command line says, and returns the exit status."""
    arguments = parse_arguments()
    # Exiting by an exception ends the stage's processes too.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if arguments.download:
            download(arguments)
            return 0
        with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
            return 0 if check(arguments, Path(scratch)) else 1
    except (Lacking, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
