"""Runs side by side: the metric that matters, the ranking by it, and the config keys that differ."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer_app.report.metrics import (
    SAMPLES_PER_SECOND,
    TOKENS_PER_SECOND,
    by_interest,
    guess_mode,
    is_score,
)
from trainer_app.report.run import Run


class Comparison:
    def __init__(self, root: Path, runs: list[Run]) -> None:
        self.root = root
        logged = {name for run in runs for name in run.metrics}
        votes = Counter(
            name for run in runs for name in [n for n in run.named_metrics if n in logged][:1]
        )
        self.metrics = by_interest(logged, [name for name, _ in votes.most_common(1)])
        self.scores = [name for name in self.metrics if is_score(name) or name in votes]
        self.main = self.scores[0] if self.scores else None
        self.modes = {name: guess_mode(name) for name in self.scores} | _configured_modes(runs)
        self.keys = _differing_keys([run.config for run in runs if run.config])
        self.runs = sorted(runs, key=self._rank)

    def label(self, run: Run) -> str:
        return (
            self.root.resolve().name
            if run.folder == self.root
            else str(run.folder.relative_to(self.root))
        )

    def best(self, run: Run, metric: str | None) -> tuple[float, int] | None:
        """The best finite value, and its step."""
        if metric not in run.metrics:
            return None
        return run.metrics[metric].high if self.modes[metric] == "max" else run.metrics[metric].low

    def headline(self) -> str:
        counts = ", ".join(
            f"{n} {status}" for status, n in Counter(run.status for run in self.runs).most_common()
        )
        text = f"{len(self.runs)} run{'s' * (len(self.runs) != 1)}: {counts}."
        if self.main is None:
            return text
        return f"{text} Ranked by best {self.main} ({'higher' if self.modes[self.main] == 'max' else 'lower'} is better)."

    def records(self) -> list[dict[str, Any]]:
        """What `format=json` prints."""
        return [self._record(run) for run in self.runs]

    def _record(self, run: Run) -> dict[str, Any]:
        best = {name: found for name in self.scores if (found := self.best(run, name))}
        return {
            "run_dir": str(run.folder),
            "name": str(run.config.get("name", self.label(run))),
            "status": run.status,
            "error": run.error,
            "global_step": run.global_step,
            "metrics": {
                name: m.last if math.isfinite(m.last) else None for name, m in run.metrics.items()
            },
            "best": {name: value for name, (value, _) in best.items()},
            "best_step": {name: step for name, (_, step) in best.items()},
            "config": {key: run.config[key] for key in self.keys if key in run.config},
            "throughput": {
                name.removeprefix("perf/"): run.metrics[name].median
                if name in run.metrics
                else None
                for name in (SAMPLES_PER_SECOND, TOKENS_PER_SECOND)
            },
            "resumes": [asdict(resume) for resume in run.resumes],
        }

    def _rank(self, run: Run) -> tuple[bool, float]:
        best = self.best(run, self.main)
        if best is None or self.main is None:
            return run.status == "damaged", math.inf
        return run.status == "damaged", -best[0] if self.modes[self.main] == "max" else best[0]


def _configured_modes(runs: list[Run]) -> dict[str, str]:
    """`checkpoint.mode` for each monitored metric. Where runs disagree, the commonest."""
    pairs = Counter(
        (str(run.config.get("checkpoint.monitor")), str(run.config.get("checkpoint.mode")))
        for run in runs
    )
    return {
        metric: mode
        for (metric, mode), _ in reversed(pairs.most_common())
        if mode in ("min", "max")
    }


def _differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    # An empty mapping differs only where another run has keys in it, and those are listed.
    keys = {key for config in configs for key, value in config.items() if value != {}} - {"run_dir"}
    return sorted(
        key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)
    )
