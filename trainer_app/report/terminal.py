"""The table in the terminal. Cells are `Text`, so that nothing in a name is read as markup."""

import sys

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainer_app.report import columns
from trainer_app.report.columns import Column
from trainer_app.report.comparison import Comparison
from trainer_app.report.text import visible

FURTHER_METRICS = 4
UNLIMITED = 1_000_000
STATUS_STYLES = {
    "finished": "green",
    "running": "cyan",
    "stopped": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "damaged": "magenta",
}


def print_table(comparison: Comparison) -> None:
    """One row per run. Keys that do not fit beside the results go below them, and nothing is cut."""
    console = Console(width=None if sys.stdout.isatty() else UNLIMITED)
    places = range(1, len(comparison.runs) + 1)
    place = Column("#", [str(n) for n in places], list(places))
    head = [place, columns.labels(comparison)]
    results = [columns.statuses(comparison), columns.steps(comparison)]
    if comparison.main is not None:
        results += [
            columns.best(comparison, comparison.main, "best"),
            columns.last(comparison, comparison.main, "last"),
        ]
    settings, speeds = columns.settings(comparison), columns.speeds(comparison)
    results += speeds[:1]

    beside = _width(head + settings + results) <= console.width
    shown = head + settings + results if beside else head + results
    further = [
        columns.last(comparison, name, name) for name in comparison.scores[1 : 1 + FURTHER_METRICS]
    ]
    for column in speeds[1:] + further:
        if _width([*shown, column]) <= console.width:
            shown.append(column)

    console.print(Text(visible(comparison.headline())), end="\n\n")
    console.print(_table(shown))
    if not beside:
        _print_list(
            console, "Keys that differ", [_overrides(settings, row) for row in range(len(places))]
        )
    _print_list(
        console, "Errors", [visible(" ".join((run.error or "").split())) for run in comparison.runs]
    )


def _width(shown: list[Column]) -> int:
    return sum(max(map(cell_len, [column.title, *column.texts])) + 2 for column in shown) - 2


def _table(shown: list[Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in shown:
        table.add_column(
            Text(column.title), justify="right" if column.numeric else "left", overflow="fold"
        )
    for row in zip(*(column.texts for column in shown), strict=True):
        table.add_row(*(Text(text, style=STATUS_STYLES.get(text, "")) for text in row))
    return table


def _overrides(settings: list[Column], row: int) -> str:
    return " ".join(
        f"{column.title}={column.texts[row]}"
        for column in settings
        if column.order[row] is not None
    )


def _print_list(console: Console, title: str, texts: list[str]) -> None:
    """The runs that have a text, under their numbers in the table."""
    if not any(texts):
        return
    console.print(Text(f"\n{title}", style="bold"))
    digits = len(str(len(texts)))
    for place, text in enumerate(texts, 1):
        if text:
            for index, line in enumerate(
                Text(text).wrap(console, max(console.width - digits - 2, 1), overflow="fold")
            ):
                console.print(Text(f"{'' if index else place:>{digits}}  {line.plain.rstrip()}"))
