"""Reading one run folder. A file that cannot be read marks the run as damaged, and the other files still count."""

import csv
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from trainer_app.config.compare import flatten
from trainer_app.errors import Refused
from trainer_app.report.curves import thin_all
from trainer_app.report.history import Series, read_history
from trainer_app.report.metrics import Summary, summarize
from trainer_app.runs.folder import check_version
from trainer_app.runs.lock import holder

LAYOUT = "devices {devices} × nodes {num_nodes} × accumulation {accumulate_grad_batches}"


@dataclass(frozen=True)
class Resume:
    step: int
    layout: str
    layout_changed: bool


@dataclass
class Run:
    folder: Path
    status: str = "interrupted"
    error: str | None = None
    global_step: int | None = None
    config: dict[str, Any] = field(default_factory=dict)  # By dotted key.
    metrics: dict[str, Summary] = field(default_factory=dict)
    curves: dict[str, Series] = field(default_factory=dict)
    curves_left_out: set[str] = field(default_factory=set)
    resumes: list[Resume] = field(default_factory=list)

    @property
    def named_metrics(self) -> list[str]:
        """The metrics that the config says matter, the foremost first."""
        return [
            name
            for key in ("objective", "checkpoint.monitor")
            if isinstance(name := self.config.get(key), str)
        ]


def read_run(folder: Path, points: int) -> Run:
    """The run, with curves of at most `points` points in all. Its full history is not kept."""
    run = Run(folder)
    faults = []

    def attempt(name: str, read: Callable[[Run, Path], None]) -> None:
        try:
            read(run, folder / name)
        except FileNotFoundError:
            if name == "config.yaml" and run.status != "running":
                faults.append(f"{name} is missing")
        except OSError as error:
            faults.append(f"{name}: {error.strerror or error}")
        except KeyError as error:
            faults.append(f"{name}: the key {error} is missing")
        except (Refused, ValueError, TypeError, OverflowError, csv.Error, yaml.YAMLError) as error:
            faults.append(f"{name}: {' '.join(str(error).split())}")

    # The lock comes first: a run that ends meanwhile writes its result before it lets go.
    attempt(".lock", _read_lock)
    attempt("config.yaml", _read_config)
    attempt("plan.json", _read_plan)
    attempt("metrics.csv", lambda run, path: _read_metrics(run, path, points))
    if run.status != "running":
        attempt("result.json", _read_result)
    if faults:
        run.status, run.error = "damaged", "; ".join(faults)
    return run


def _read_lock(run: Run, path: Path) -> None:
    if holder(path.parent) is not None:
        run.status = "running"


def _read_config(run: Run, path: Path) -> None:
    config = yaml.load(
        path.read_text(encoding="utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    )
    # YAML has dates and .inf, and strict JSON has not: they become text.
    run.config = flatten(json.loads(json.dumps(_mapping(config), default=str), parse_constant=str))


def _read_plan(run: Run, path: Path) -> None:
    starts = [
        (int(start["step"]), LAYOUT.format_map(start))
        for start in _versioned(path).get("starts", [])
    ]
    run.resumes = [
        Resume(step, layout, layout != before) for (_, before), (step, layout) in pairwise(starts)
    ]


def _read_metrics(run: Run, path: Path, points: int) -> None:
    history = read_history(path)
    run.metrics = {name: summarize(series) for name, series in history.items()}
    run.curves = thin_all(history, points, run.named_metrics)
    run.curves_left_out = history.keys() - run.curves.keys()
    run.global_step = max((int(series.steps[-1]) for series in history.values()), default=None)


def _read_result(run: Run, path: Path) -> None:
    result = _versioned(path)
    if result["status"] not in ("finished", "stopped", "failed"):
        raise ValueError(f"unknown status {result['status']!r}")
    run.status, run.error = result["status"], str(result["error"]) if result.get("error") else None
    if result["global_step"] is not None:
        run.global_step = int(result["global_step"])
    for name, value in _mapping(result["metrics"]).items():
        last = math.nan if value is None else float(value)
        if name in run.metrics:
            run.metrics[name] = replace(run.metrics[name], last=last)
        elif math.isfinite(last):
            only = (last, run.global_step or 0)
            run.metrics[name] = Summary(last, only, only, last)
        else:
            run.metrics[name] = Summary(last)


def _versioned(path: Path) -> dict[str, Any]:
    content = _mapping(json.loads(path.read_text(encoding="utf-8")))
    check_version(content["format_version"], "it")
    return content


def _mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected keys and values, found {value!r:.40}")
    return value
