"""The page: one HTML file with plotly.js, the page's script and the data inside it."""

import base64
import json
import os
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer_app.report.blowups import find_blowups
from trainer_app.report.columns import Column, Columns
from trainer_app.report.comparison import Comparison
from trainer_app.report.history import Series
from trainer_app.report.metrics import is_loss
from trainer_app.report.rows import Row, notes
from trainer_app.report.text import one_line, visible

MAX_METRICS_IN_TABLE = 8
MAX_CELL_LENGTH = 200
MAX_ERROR_LENGTH = 2000
# They become one script, in which each uses only those before it.
SCRIPTS = ("state.js", "traces.js", "charts.js", "table.js", "page.js")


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
        script="\n".join(map(_read_asset, SCRIPTS)),
    )


def _read_asset(name: str) -> str:
    return (files("trainer_app.report") / "assets" / name).read_text(encoding="utf-8")


def _page_data(comparison: Comparison) -> dict[str, Any]:
    """Returns all that the scripts draw. Each row of seeds is followed by its runs' rows."""
    rows = [each for row in comparison.rows for each in (row, *row.seeds)]
    blowups = find_blowups(comparison.runs)
    metrics_left_out = {name for run in comparison.runs for name in run.curves_left_out}
    return {
        "title": visible(comparison.root.resolve().name),
        "headline": visible(comparison.headline()),
        "columns": _table_data(comparison, Columns(comparison, rows)),
        "rows": [_row_data(comparison, row, blowups) for row in rows],
        "charts": _charts_data(comparison, rows),
        "leftOut": len(metrics_left_out),
    }


def _row_data(comparison: Comparison, row: Row, blowups: set[Path]) -> dict[str, Any]:
    data: dict[str, Any] = {
        "label": visible(row.label),
        "numSeeds": len(row.seeds),
        "isRepeat": row.is_repeat,
        "blewUp": any(run.folder in blowups for run in row.runs),
        "notes": visible(" ".join(notes(row, comparison.main_metric))),
        "resumes": [],
        "lostNodes": [],
    }
    if row.seeds:
        return data
    (run,) = row.runs
    data["error"] = _truncate(visible(one_line(run.error or "")), MAX_ERROR_LENGTH)
    data["divergedAt"] = run.diverged_at
    data["lostNodes"] = [visible(node.describe()) for node in run.lost_nodes]
    for resume in run.resumes:
        data["resumes"].append([resume.step, visible(resume.layout), resume.layout_changed])
    return data


def _charts_data(comparison: Comparison, rows: list[Row]) -> list[dict[str, Any]]:
    """Returns a chart for each metric that has a curve. A curve names its row by its index."""
    charts = []
    for metric in comparison.metrics:
        curves = []
        for index, row in enumerate(rows):
            if metric in row.bands:
                band = row.bands[metric]
                spread = [_encode(band.stds, "<f4"), _encode(band.counts, "<u4")]
                curves.append([index, *_encode_series(band.mean), *spread])
            elif not row.seeds and metric in row.runs[0].curves:
                curves.append([index, *_encode_series(row.runs[0].curves[metric])])
        if curves:
            chart = {
                "metric": visible(metric),
                "isLoss": is_loss(metric),
                "higherIsBetter": comparison.modes.get(metric) == "max",
                "curves": curves,
            }
            charts.append(chart)
    return charts


def _table_data(comparison: Comparison, columns: Columns) -> list[dict[str, Any]]:
    """Returns the table's columns. The settings stand between the main metric and the others."""
    scores = []
    for metric in comparison.scores[:MAX_METRICS_IN_TABLE]:
        scores.append(columns.best(metric, f"best {metric}"))
        scores.append(columns.last(metric, f"last {metric}"))
    main_scores = scores[:2]
    other_scores = scores[2:]

    groups = [
        ("label", [columns.labels()]),
        ("count", columns.counts()),
        ("status", [columns.statuses()]),
        ("result", [columns.steps(), *main_scores, *columns.speeds()]),
        ("setting", columns.settings(comparison.differing_keys)),
        ("result", other_scores),
    ]
    return [_column_data(column, kind) for kind, group in groups for column in group]


def _column_data(column: Column, kind: str) -> dict[str, Any]:
    texts = column.texts
    if kind == "setting":
        texts = _shorten(texts)
    sort_keys = []
    for sort_key, text in zip(column.sort_keys, texts, strict=True):
        if isinstance(sort_key, str):
            sort_key = text
        sort_keys.append(sort_key)
    return {
        "kind": kind,
        "title": column.title,
        "numeric": column.numeric,
        "texts": texts,
        "order": sort_keys,
    }


def _shorten(texts: list[str]) -> list[str]:
    """Cuts the texts that are too long for a cell, first by the start that they all share."""
    long_texts = [text for text in texts if len(text) > MAX_CELL_LENGTH]
    if not long_texts:
        return texts
    shared = len(os.path.commonprefix(long_texts))
    start = min(shared - MAX_CELL_LENGTH // 10, max(map(len, long_texts)) - MAX_CELL_LENGTH + 1)
    shortened = []
    for text in texts:
        if len(text) > MAX_CELL_LENGTH and start > 0:
            text = "…" + text[start:]
        shortened.append(_truncate(text, MAX_CELL_LENGTH))
    return shortened


def _truncate(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return text[: max_length - 1] + "…"


def _encode_series(series: Series) -> list[str]:
    """Returns the steps and the values as base64 of 32-bit numbers.

    That takes 10.7 characters a point, whatever the numbers are.
    """
    return [_encode(series.steps, "<u4"), _encode(series.values, "<f4")]


def _encode(array: NDArray[Any], dtype: str) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(array.astype(dtype).tobytes()).decode()
