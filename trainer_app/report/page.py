"""The page: one HTML file with plotly.js, our script and the data inside it."""

import base64
import json
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from trainer_app.report import columns
from trainer_app.report.comparison import Comparison
from trainer_app.report.history import Series
from trainer_app.report.text import visible

METRICS_IN_TABLE = 8
LONGEST_CELL = 200
LONGEST_ERROR = 2000


def render_page(comparison: Comparison) -> str:
    from plotly.offline import get_plotlyjs

    def asset(name: str) -> str:
        return (files("trainer_app.report") / "assets" / name).read_text(encoding="utf-8")

    # No "<" may stand in the data: "</script>" in a name would end the element.
    data = json.dumps(_data(comparison), separators=(",", ":"), allow_nan=False).replace(
        "<", "\\u003c"
    )
    return Template(asset("page.html")).substitute(
        style=asset("page.css"), plotly=get_plotlyjs(), data=data, script=asset("page.js")
    )


def _data(comparison: Comparison) -> dict[str, Any]:
    charts = []
    for name in comparison.metrics:
        curves = [
            [n, *_encode(run.curves[name])]
            for n, run in enumerate(comparison.runs)
            if name in run.curves
        ]
        if curves:
            charts.append({"metric": visible(name), "curves": curves})
    return {
        "title": visible(comparison.root.resolve().name),
        "headline": visible(comparison.headline()),
        "columns": _columns(comparison),
        "runs": [
            {
                "label": visible(comparison.label(run)),
                "error": run.error and _clip(visible(" ".join(run.error.split())), LONGEST_ERROR),
                "resumes": [
                    [resume.step, visible(resume.layout), resume.layout_changed]
                    for resume in run.resumes
                ],
            }
            for run in comparison.runs
        ],
        "charts": charts,
        "leftOut": len({name for run in comparison.runs for name in run.curves_left_out}),
    }


def _columns(comparison: Comparison) -> list[dict[str, Any]]:
    scores = [
        column(comparison, name, f"{word} {name}")
        for name in comparison.scores[:METRICS_IN_TABLE]
        for word, column in (("best", columns.best), ("last", columns.last))
    ]
    kinds = [
        ("label", [columns.labels(comparison)]),
        ("status", [columns.statuses(comparison)]),
        ("result", [columns.steps(comparison), *scores[:2], *columns.speeds(comparison)]),
        ("setting", columns.settings(comparison)),
        ("result", scores[2:]),
    ]
    return [
        {
            "kind": kind,
            "title": column.title,
            "numeric": column.numeric,
            "texts": [_clip(text, LONGEST_CELL) for text in column.texts],
            "order": [
                value[:LONGEST_CELL] if isinstance(value, str) else value for value in column.order
            ],
        }
        for kind, group in kinds
        for column in group
    ]


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _encode(series: Series) -> list[str]:
    """Steps and values as base64 of 32-bit numbers: 10.7 characters a point, whatever the numbers are."""
    with np.errstate(over="ignore"):
        arrays = series.steps.astype("<u4"), series.values.astype("<f4")
    return [base64.b64encode(array.tobytes()).decode() for array in arrays]
