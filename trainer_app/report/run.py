"""Reads one run folder.

A file that cannot be read marks the run as damaged, and the other files still count.
"""

import csv
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from trainer_app.config import references
from trainer_app.config.compare import flatten
from trainer_app.errors import Refused
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.report.curves import thin_all
from trainer_app.report.history import Series, read_history
from trainer_app.report.metrics import Summary, summarize, summarize_one
from trainer_app.report.text import one_line
from trainer_app.runs import lock, scores
from trainer_app.runs.folder import RunFolder, check_version

LAYOUT = "devices {devices} × nodes {num_nodes} × accumulation {accumulate_grad_batches}"
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONTENT_ERRORS = (Refused, ValueError, TypeError, OverflowError, csv.Error, yaml.YAMLError)


@dataclass(frozen=True)
class Resume:
    """A start of a run other than its first."""

    step: int
    layout: str
    layout_changed: bool


@dataclass
class Run:
    """What a report needs of one run. Only `read_run` and `add_history` write to it.

    Attributes:
        folder: The run's folder.
        state: The status in result.json, or else "running" or "interrupted".
        failure: The error in result.json.
        faults: What is wrong with each file that cannot be read.
        started: When its latest job wrote config.yaml, in seconds.
        global_step: The step that it has reached.
        config: Its config, by dotted key.
        references: Those of its values that were interpolations, as they were written.
        metrics: The summary of each metric.
        curves: The thinned series of the metrics that get a curve.
        curves_left_out: The metrics for which the page has no points left.
        resumes: Its starts after the first.
        lost_nodes: The nodes that it has gone on without.
    """

    folder: Path
    state: str = "interrupted"
    failure: str | None = None
    faults: list[str] = field(default_factory=list)
    started: float = 0.0
    global_step: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    references: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Summary] = field(default_factory=dict)
    curves: dict[str, Series] = field(default_factory=dict)
    curves_left_out: set[str] = field(default_factory=set)
    resumes: list[Resume] = field(default_factory=list)
    lost_nodes: list[LostNode] = field(default_factory=list)

    @property
    def status(self) -> str:
        """Its state, or "damaged" if one of its files cannot be read."""
        if self.faults:
            return "damaged"
        return self.state

    @property
    def error(self) -> str | None:
        """What is damaged, or else why the run failed."""
        return "; ".join(self.faults) or self.failure

    @property
    def seed(self) -> int | None:
        """Its seed, or None if its config has none."""
        seed = self.config.get("seed")
        if type(seed) is int:
            return seed
        return None

    @property
    def diverged_at(self) -> int | None:
        """The step at which a loss that was not finite ended the run."""
        return scores.diverged_at(self.failure)

    @property
    def named_metrics(self) -> list[str]:
        """The metrics that the config says matter, the foremost first."""
        names = [self.config.get("objective"), self.config.get("checkpoint.monitor")]
        return [name for name in names if isinstance(name, str)]

    def last(self, metric: str) -> float | None:
        """Returns a metric's last value, or None if the run has not logged it."""
        if metric not in self.metrics:
            return None
        return self.metrics[metric].last

    def median(self, metric: str) -> float | None:
        """Returns the median of a metric's finite values, or None if the run has none."""
        if metric not in self.metrics:
            return None
        return self.metrics[metric].median


def read_run(folder: Path) -> Run:
    """Returns a run with all but what metrics.csv says."""
    run = Run(folder)

    # The lock comes first: a run that ends meanwhile writes its result before it unlocks.
    is_running = lock.holder(folder) is not None
    with _noting_faults(folder / "config.yaml", run.faults, required=not is_running) as path:
        saved = _expect_mapping(yaml.load(path.read_text(encoding="utf-8"), _YAML_LOADER))
        run.config = _flat_json(saved)
        run.references = _read_references(folder, saved)
        run.started = path.stat().st_mtime
    with _noting_faults(folder / "plan.json", run.faults) as path:
        plan = _read_versioned_json(path)
        run.resumes = _resumes_in(plan)
        run.lost_nodes = [LostNode.from_json(entry) for entry in plan.get("lost_nodes", [])]
    if is_running:
        run.state = "running"
    else:
        with _noting_faults(folder / "result.json", run.faults) as path:
            _add_result(run, _read_versioned_json(path))
    return run


def add_history(run: Run, points: int) -> dict[str, Series]:
    """Adds summaries of metrics.csv, and curves of at most `points` points in all.

    The last step and the last values of result.json stand. It returns the full history, which the
    run does not keep.
    """
    history = {}
    with _noting_faults(run.folder / "metrics.csv", run.faults) as path:
        history = read_history(path)

    summaries = {name: summarize(series) for name, series in history.items()}
    for name, from_result in run.metrics.items():
        summaries[name] = replace(summaries.get(name, from_result), last=from_result.last)
    run.metrics = summaries
    run.curves = thin_all(history, points, run.named_metrics)
    run.curves_left_out = history.keys() - run.curves.keys()
    if run.global_step is None and history:
        run.global_step = max(int(series.steps[-1]) for series in history.values())
    return history


@contextmanager
def _noting_faults(path: Path, faults: list[str], required: bool = False) -> Iterator[Path]:
    """Turns an error in reading one file into an entry of `faults`."""
    try:
        yield path
    except FileNotFoundError:
        if required:
            faults.append(f"{path.name} is missing")
    except OSError as error:
        faults.append(f"{path.name}: {error.strerror or error}")
    except KeyError as error:
        faults.append(f"{path.name}: the key {error} is missing")
    except _CONTENT_ERRORS as error:
        faults.append(f"{path.name}: {one_line(str(error))}")


def _flat_json(config: dict[str, Any]) -> dict[str, Any]:
    # YAML has dates and .inf, and strict JSON has not. This round trip makes them text.
    as_json = json.dumps(config, default=str)
    return flatten(json.loads(as_json, parse_constant=str))


def _read_references(folder: Path, saved: dict[str, Any]) -> dict[str, Any]:
    marks = RunFolder(folder).marks()
    records = marks.get("references", {}) | marks.get("folder_references", {})
    return references.still_valid(records, saved)


def _resumes_in(plan: dict[str, Any]) -> list[Resume]:
    starts = [(int(start["step"]), LAYOUT.format_map(start)) for start in plan.get("starts", [])]
    resumes = []
    for (_, previous_layout), (step, layout) in pairwise(starts):
        resumes.append(Resume(step, layout, layout_changed=layout != previous_layout))
    return resumes


def _add_result(run: Run, result: dict[str, Any]) -> None:
    if result["status"] not in ("finished", "stopped", "failed"):
        raise ValueError(f"unknown status {result['status']!r}")
    run.state = result["status"]
    if result.get("error"):
        run.failure = str(result["error"])
    if result["global_step"] is not None:
        run.global_step = int(result["global_step"])

    for name, value in _expect_mapping(result["metrics"]).items():
        last = math.nan if value is None else float(value)
        run.metrics[name] = summarize_one(last, run.global_step or 0)


def _read_versioned_json(path: Path) -> dict[str, Any]:
    content = _expect_mapping(json.loads(path.read_text(encoding="utf-8")))
    check_version(content["format_version"], "it")
    return content


def _expect_mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected keys and values, found {value!r:.40}")
    return value
