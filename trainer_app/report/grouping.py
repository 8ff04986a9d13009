"""Finds the runs that differ only in their seed."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer_app.config import late
from trainer_app.config.compare import PATH_KEY
from trainer_app.report.bands import Band
from trainer_app.report.run import Run

# These say where or how a run was started, saved or logged, and not what it trains.
_INCIDENTAL_KEY = re.compile(
    r"seed|run_dir|config_from|source|command|format|split|test|trust_checkpoint"
    r"|launcher\.(?!env\.).*|logger(\..*)?|checkpoint\.(every_n_\w+|keep)"
    r"|trainer\.(enable_progress_bar|hang_timeout|max_time)"
)
_SEED_KEY = re.compile(r"seed|random_state|rng", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:)?([\w.]+)\s*[},]")
_DIGITS = re.compile(r"\d+")


@dataclass
class Group:
    """The runs of one config, with one seed each. A run without such kin is a group of one.

    Attributes:
        runs: The runs that count, in the order of their seeds.
        repeats: Further runs of those seeds, which do not count.
        bands: The mean curve of each metric, if there are several runs.
    """

    runs: list[Run]
    repeats: list[Run] = field(default_factory=list)
    bands: dict[str, Band] = field(default_factory=dict)


def group_by_seed(runs: list[Run]) -> list[Group]:
    """Returns groups that hold each run once.

    A value such as `name=gpt-${seed}` is compared as it was written, where the run has recorded
    that. A shell's loop leaves no record. So a number in a text, or the value of a key such as
    `data.split_seed`, may also differ if it equals the seed in every run that is otherwise alike.
    """
    groups = [Group([run]) for run in runs if run.seed is None]
    seeded = [run for run in runs if run.seed is not None]
    settings = {run.folder: _settings(run) for run in seeded}

    for alike in _partition(seeded, lambda run: settings[run.folder].without_numbers):
        numbers = {run.folder: settings[run.folder].numbers for run in alike}
        for same_config in _partition_by_numbers(alike, numbers):
            for batch in _split_repeated_sweeps(same_config):
                groups.extend(_count_each_seed_once(batch))
    return sorted(groups, key=lambda group: group.runs[0].folder)


@dataclass(frozen=True)
class _Settings:
    """What a run trains, in two parts: the numbers that might be its seed, and all the rest."""

    numbers: list[str]
    without_numbers: str


def _settings(run: Run) -> _Settings:
    numbers: list[str] = []

    def take_numbers(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: take_numbers(name, value[name]) for name in sorted(value)}
        if isinstance(value, list):
            return [take_numbers(key, item) for item in value]
        if isinstance(value, str):
            text = _without_own_folder(run, key, value)
            numbers.extend(_DIGITS.findall(text))
            return _DIGITS.sub("0", text)
        if type(value) is int and _SEED_KEY.search(key.rpartition(".")[2]):
            numbers.append(str(value))
            return 0
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return value

    as_written = run.config | _references_to_seed_or_folder(run)
    config = {key: value for key, value in as_written.items() if _defines_run(run, key, value)}
    without_numbers = json.dumps(take_numbers("", config))
    return _Settings(numbers, without_numbers)


def _references_to_seed_or_folder(run: Run) -> dict[str, Any]:
    """Returns the values that follow from those two, directly or through other keys."""
    # A variable's value is part of the config, and the text does not show it.
    texts = {key: text for key, text in run.references.items() if "oc.env" not in str(text)}
    found = {key: text for key, text in texts.items() if late.names_folder(text)}
    sources = {"seed"}
    while sources:
        followers = {
            key: text
            for key, text in texts.items()
            if key not in found and sources.intersection(_REFERENCE.findall(str(text)))
        }
        found |= followers
        sources = set(followers)
    return found


def _defines_run(run: Run, key: str, value: Any) -> bool:
    if _INCIDENTAL_KEY.fullmatch(key) or value == {}:
        return False
    if key == "ckpt_path":
        # Going on from a checkpoint of its own is a resume. Another run's is a different start.
        path = _without_own_folder(run, key, str(value))
        return value not in (None, "best", "last") and not late.names_folder(path)
    if key == "imports":
        return bool(value)  # Earlier releases saved no such key.
    return True


def _without_own_folder(run: Run, key: str, text: str) -> str:
    """Returns a path inside the run's folder as it is written with `${run_dir}`."""
    if "/" not in text and not PATH_KEY.search(key):
        return text
    for folder in (os.path.abspath(run.folder), run.config.get("run_dir")):
        if isinstance(folder, str) and f"{text}/".startswith(f"{folder}/"):
            return late.RUN_DIR + text.removeprefix(folder)
    return text


def _partition_by_numbers(runs: list[Run], numbers: dict[Path, list[str]]) -> list[list[Run]]:
    """Splits runs by their numbers, apart from those that are the seed in all of them."""

    def is_seed(run: Run, index: int) -> bool:
        return numbers[run.folder][index].lstrip("0") == str(run.seed).lstrip("0")

    indices = range(len(numbers[runs[0].folder]))
    fixed = [index for index in indices if not all(is_seed(run, index) for run in runs)]
    return _partition(runs, lambda run: tuple(numbers[run.folder][index] for index in fixed))


def _split_repeated_sweeps(runs: list[Run]) -> list[list[Run]]:
    """Keeps apart sweeps that ran the same seeds, as one does before and after an edit of code."""
    if _count_seeds(runs) == len(runs):
        return [runs]
    by_parent = _partition(runs, lambda run: run.folder.parent)
    sweeps = [siblings for siblings in by_parent if _count_seeds(siblings) > 1]
    if len(sweeps) > 1:
        return by_parent
    return [runs]


def _count_each_seed_once(runs: list[Run]) -> list[Group]:
    """Takes the newest run of each seed, and a finished one before any other."""
    if _count_seeds(runs) == 1:
        return [Group([run]) for run in runs]
    group = Group([])
    by_seed = sorted(runs, key=lambda run: run.seed or 0)
    for attempts in _partition(by_seed, lambda run: run.seed):
        attempts.sort(key=lambda run: (run.status == "finished", run.started))
        group.runs.append(attempts[-1])
        group.repeats.extend(attempts[:-1])
    return [group]


def _count_seeds(runs: list[Run]) -> int:
    return len({run.seed for run in runs})


def _partition(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())
