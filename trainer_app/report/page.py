"""The page: one HTML file with plotly.js, the page's script and the data inside it."""

import base64
import json
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer_app.report import columns
from trainer_app.report.columns import Column
from trainer_app.report.comparison import Comparison
from trainer_app.report.history import Series
from trainer_app.report.run import Run
from trainer_app.report.text import one_line, visible

MAX_METRICS_IN_TABLE = 8
MAX_CELL_LENGTH = 200
MAX_ERROR_LENGTH = 2000


def render_page(comparison: Comparison) -> str:
    """Returns the HTML of the page, which needs no network."""
    from plotly.offline import get_plotlyjs

    data = json.dumps(_page_data(comparison), separators=(",", ":"), allow_nan=False)
    # No "<" may stand in the data: "</script>" in a name would end the element.
    data = data.replace("<", "\\u003c")
    return Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        plotly=get_plotlyjs(),
        data=data,
        script=_read_asset("page.js"),
    )


def _read_asset(name: str) -> str:
    return (files("trainer_app.report") / "assets" / name).read_text(encoding="utf-8")


def _page_data(comparison: Comparison) -> dict[str, Any]:
    """Returns all that page.js draws."""
    metrics_left_out = {name for run in comparison.runs for name in run.curves_left_out}
    return {
        "title": visible(comparison.root.resolve().name),
        "headline": visible(comparison.headline()),
        "columns": _table_data(comparison),
        "runs": [_run_data(run, comparison.label(run)) for run in comparison.runs],
        "charts": _charts_data(comparison),
        "leftOut": len(metrics_left_out),
    }


def _run_data(run: Run, label: str) -> dict[str, Any]:
    error = None
    if run.error:
        error = _truncate(visible(one_line(run.error)), MAX_ERROR_LENGTH)
    resumes = [
        [resume.step, visible(resume.layout), resume.layout_changed] for resume in run.resumes
    ]
    return {"label": visible(label), "error": error, "resumes": resumes}


def _charts_data(comparison: Comparison) -> list[dict[str, Any]]:
    """Returns a chart for each metric that has a curve. A curve names its run by its index."""
    charts = []
    for metric in comparison.metrics:
        curves = []
        for run_index, run in enumerate(comparison.runs):
            if metric in run.curves:
                curves.append([run_index, *_encode_series(run.curves[metric])])
        if curves:
            charts.append({"metric": visible(metric), "curves": curves})
    return charts


def _table_data(comparison: Comparison) -> list[dict[str, Any]]:
    """Returns the table's columns. The settings stand between the main metric and the others."""
    scores = []
    for metric in comparison.scores[:MAX_METRICS_IN_TABLE]:
        scores.append(columns.best(comparison, metric, f"best {metric}"))
        scores.append(columns.last(comparison, metric, f"last {metric}"))
    main_scores = scores[:2]
    other_scores = scores[2:]

    groups = [
        ("label", [columns.labels(comparison)]),
        ("status", [columns.statuses(comparison)]),
        ("result", [columns.steps(comparison), *main_scores, *columns.speeds(comparison)]),
        ("setting", columns.settings(comparison)),
        ("result", other_scores),
    ]
    return [_column_data(column, kind) for kind, group in groups for column in group]


def _column_data(column: Column, kind: str) -> dict[str, Any]:
    sort_keys = []
    for sort_key in column.sort_keys:
        if isinstance(sort_key, str):
            sort_key = sort_key[:MAX_CELL_LENGTH]
        sort_keys.append(sort_key)
    return {
        "kind": kind,
        "title": column.title,
        "numeric": column.numeric,
        "texts": [_truncate(text, MAX_CELL_LENGTH) for text in column.texts],
        "order": sort_keys,
    }


def _truncate(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return text[: max_length - 1] + "…"


def _encode_series(series: Series) -> list[str]:
    """Returns the steps and the values as base64 of 32-bit numbers.

    That takes 10.7 characters a point, whatever the numbers are.
    """
    steps = series.steps.astype("<u4")
    with np.errstate(over="ignore"):
        values = series.values.astype("<f4")
    return [_to_base64(steps), _to_base64(values)]


def _to_base64(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()
