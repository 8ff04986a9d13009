"""Puts runs side by side: the main metric, the ranking by it, and the config keys that differ."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer_app.report.grouping import Group
from trainer_app.report.metrics import (
    SAMPLES_PER_SECOND,
    TOKENS_PER_SECOND,
    Point,
    by_interest,
    is_score,
)
from trainer_app.report.rows import Row, failure
from trainer_app.report.run import Run
from trainer_app.runs import naming
from trainer_app.runs.scores import Spread, direction, guess_mode, rank_key, spread


class Comparison:
    """The runs under one folder, ranked.

    Attributes:
        root: The folder.
        metrics: Every metric that a run has logged, the most interesting first.
        scores: Those of them that have a best value.
        main_metric: The score that the runs are ranked by, if there is one.
        modes: Whether the best value of each score is its "min" or its "max".
        differing_keys: The config keys in which the runs differ.
        runs: The runs, best first. Damaged ones come last.
        has_seeds: Whether any runs differ only in their seed.
        rows: The table, best first. Runs that differ only in their seed are one row.
    """

    def __init__(self, root: Path, groups: list[Group]) -> None:
        self.root = root
        runs = [run for group in groups for run in group.runs + group.repeats]
        runs.sort(key=lambda run: run.folder)
        logged = {name for run in runs for name in run.metrics}
        votes = _votes_for_main_metric(runs, logged)
        most_voted = [name for name, _ in votes.most_common(1)]
        self.metrics = by_interest(logged, first=most_voted)
        self.scores = [name for name in self.metrics if is_score(name) or name in votes]
        self.main_metric = next(iter(self.scores), None)
        guessed_modes = {name: guess_mode(name) for name in self.scores}
        self.modes = guessed_modes | _configured_modes(runs)
        self.differing_keys = _differing_keys([run.config for run in runs if run.config])
        self.runs = sorted(runs, key=self._rank_of_run)
        self.has_seeds = any(len(group.runs) > 1 for group in groups)
        self.rows = self._rows(sorted(groups, key=self._rank_of_group))

    def label(self, run: Run) -> str:
        """Returns a run's folder relative to the root, or its name if it is the root."""
        if run.folder == self.root:
            return self.root.resolve().name
        return str(run.folder.relative_to(self.root))

    def best(self, run: Run, metric: str) -> Point | None:
        """Returns a run's best finite value of a score, with its step."""
        if metric not in run.metrics:
            return None
        if self.modes[metric] == "max":
            return run.metrics[metric].highest
        return run.metrics[metric].lowest

    def best_value(self, run: Run, metric: str) -> float | None:
        """Returns a run's best finite value of a score."""
        if point := self.best(run, metric):
            return point.value
        return None

    def score(self, runs: list[Run]) -> Spread | None:
        """Returns the mean of the best values of the main metric, over the runs that have one."""
        if self.main_metric is None:
            return None
        values = [self.best_value(run, self.main_metric) for run in runs]
        return spread([value for value in values if value is not None])

    def headline(self) -> str:
        """Returns the line above the table: how many runs there are, and what ranks them."""
        statuses = Counter(run.status for run in self.runs)
        counts = ", ".join(f"{number} {status}" for status, number in statuses.most_common())
        noun = "run" if len(self.runs) == 1 else "runs"
        text = f"{len(self.runs)} {noun}: {counts}."
        if self.main_metric is None:
            return text
        measure = f"best {self.main_metric}"
        if self.has_seeds:
            measure = f"the mean over seeds of the {measure}"
        return f"{text} Ranked by {measure} ({direction(self.modes[self.main_metric])})."

    def records(self) -> list[dict[str, Any]]:
        """Returns what `format=json` prints."""
        return [self._record(run) for run in self.runs]

    def _record(self, run: Run) -> dict[str, Any]:
        best_points = {}
        for name in self.scores:
            if point := self.best(run, name):
                best_points[name] = point
        last_values = {name: _finite_or_none(summary.last) for name, summary in run.metrics.items()}
        throughput = {
            name.removeprefix("perf/"): run.median(name)
            for name in (SAMPLES_PER_SECOND, TOKENS_PER_SECOND)
        }
        record: dict[str, Any] = {
            "run_dir": str(run.folder),
            "name": str(run.config.get("name", self.label(run))),
            "status": run.status,
            "error": run.error,
            "global_step": run.global_step,
            "metrics": last_values,
            "best": {name: point.value for name, point in best_points.items()},
            "best_step": {name: point.step for name, point in best_points.items()},
            "config": {key: run.config[key] for key in self.differing_keys if key in run.config},
            "throughput": throughput,
            "resumes": [asdict(resume) for resume in run.resumes],
        }
        if run.lost_nodes:
            record["lost_nodes"] = [node.as_json() for node in run.lost_nodes]
        return record

    def _rank_of_run(self, run: Run) -> tuple[bool, float]:
        """Returns the key by which the runs are sorted: lower is better."""
        return run.status == "damaged", self._rank_by_score([run])

    def _rank_of_group(self, group: Group) -> tuple[bool, bool, bool, float]:
        """Returns the key by which the rows are sorted: lower is better.

        The mean of the seeds that survived flatters a config, so a failure costs a row its rank.
        """
        is_damaged = all(run.status == "damaged" for run in group.runs)
        has_failure = self.has_seeds and any(failure(run, self.main_metric) for run in group.runs)
        rank = self._rank_by_score(group.runs)
        return is_damaged, rank == math.inf, has_failure, rank

    def _rank_by_score(self, runs: list[Run]) -> float:
        if self.main_metric is None:
            return math.inf
        return rank_key(self.score(runs), self.modes[self.main_metric])

    def _rows(self, groups: list[Group]) -> list[Row]:
        patterns = [naming.pattern([self.label(run) for run in group.runs]) for group in groups]
        uses = Counter(patterns)
        rows = []
        for place, (group, label) in enumerate(zip(groups, patterns, strict=True), start=1):
            if len(group.runs) == 1:
                rows.append(Row(str(place), label, group.runs))
                continue
            if uses[label] > 1 or label == "*":
                label = f"{self.label(group.runs[0])} and {len(group.runs) - 1} more"
            rows.append(Row(str(place), label, group.runs, self._seeds(group, place), group.bands))
        return rows

    def _seeds(self, group: Group, place: int) -> list[Row]:
        rows = []
        for number, run in enumerate(group.runs + group.repeats, start=1):
            is_repeat = number > len(group.runs)
            rows.append(Row(f"{place}.{number}", self.label(run), [run], is_repeat=is_repeat))
        return rows


def _finite_or_none(value: float) -> float | None:
    if math.isfinite(value):
        return value
    return None


def _votes_for_main_metric(runs: list[Run], logged: set[str]) -> Counter[str]:
    """Counts, for each run, the first metric that its config names and that any run has logged."""
    votes: Counter[str] = Counter()
    for run in runs:
        for name in run.named_metrics:
            if name in logged:
                votes[name] += 1
                break
    return votes


def _configured_modes(runs: list[Run]) -> dict[str, str]:
    """Returns `checkpoint.mode` for each monitored metric: the commonest, where runs disagree."""
    settings: Counter[tuple[str, str]] = Counter()
    for run in runs:
        metric = str(run.config.get("checkpoint.monitor"))
        mode = str(run.config.get("checkpoint.mode"))
        settings[metric, mode] += 1

    modes: dict[str, str] = {}
    for (metric, mode), _ in settings.most_common():
        if mode in ("min", "max"):
            modes.setdefault(metric, mode)
    return modes


def _differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    keys: set[str] = set()
    for config in configs:
        # An empty mapping differs only where another run has keys in it, and those are listed.
        keys.update(key for key, value in config.items() if value != {})
    keys.discard("run_dir")

    def differs(key: str) -> bool:
        return any(config.get(key) != configs[0].get(key) for config in configs)

    return sorted(filter(differs, keys))
