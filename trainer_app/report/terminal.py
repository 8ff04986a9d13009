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
from trainer_app.report.text import one_line, visible

MAX_FURTHER_METRICS = 4
UNLIMITED_WIDTH = 1_000_000
COLUMN_GAP = 2
STATUS_STYLES = {
    "finished": "green",
    "running": "cyan",
    "stopped": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "damaged": "magenta",
}


def print_table(comparison: Comparison) -> None:
    """Prints one row per run.

    Config keys that do not fit beside the results go below the table, and nothing is cut.
    """
    console = _make_console()
    names = [_places(comparison), columns.labels(comparison)]
    settings = columns.settings(comparison)
    results = _essential_results(comparison)

    shown = names + settings + results
    settings_fit = _width(shown) <= console.width
    if not settings_fit:
        shown = names + results
    for column in _optional_results(comparison):
        if _width([*shown, column]) <= console.width:
            shown.append(column)

    console.print(Text(visible(comparison.headline())), end="\n\n")
    console.print(_build_table(shown))
    if not settings_fit:
        overrides = [_as_overrides(settings, row) for row in range(len(comparison.runs))]
        _print_list(console, "Keys that differ", overrides)
    errors = [visible(one_line(run.error or "")) for run in comparison.runs]
    _print_list(console, "Errors", errors)


def _make_console() -> Console:
    if sys.stdout.isatty():
        return Console()
    return Console(width=UNLIMITED_WIDTH)


def _places(comparison: Comparison) -> Column:
    places = range(1, len(comparison.runs) + 1)
    return Column("#", texts=[str(place) for place in places], sort_keys=list(places))


def _essential_results(comparison: Comparison) -> list[Column]:
    """Returns the columns of results that are shown however narrow the terminal is."""
    results = [columns.statuses(comparison), columns.steps(comparison)]
    if comparison.main_metric is not None:
        results.append(columns.best(comparison, comparison.main_metric, "best"))
        results.append(columns.last(comparison, comparison.main_metric, "last"))
    return results + columns.speeds(comparison)[:1]


def _optional_results(comparison: Comparison) -> list[Column]:
    """Returns the columns that are added where there is room, the most wanted first."""
    results = columns.speeds(comparison)[1:]
    for metric in comparison.scores[1 : 1 + MAX_FURTHER_METRICS]:
        results.append(columns.last(comparison, metric, title=metric))
    return results


def _width(shown: list[Column]) -> int:
    widths = [max(map(cell_len, [column.title, *column.texts])) for column in shown]
    return sum(widths) + COLUMN_GAP * (len(shown) - 1)


def _build_table(shown: list[Column]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in shown:
        table.add_column(
            Text(column.title), justify="right" if column.numeric else "left", overflow="fold"
        )
    for row in zip(*(column.texts for column in shown), strict=True):
        cells = [Text(text, style=STATUS_STYLES.get(text, "")) for text in row]
        table.add_row(*cells)
    return table


def _as_overrides(settings: list[Column], row: int) -> str:
    """Returns one run's settings as KEY=VALUE words."""
    present = [column for column in settings if column.sort_keys[row] is not None]
    return " ".join(f"{column.title}={column.texts[row]}" for column in present)


def _print_list(console: Console, title: str, texts: list[str]) -> None:
    """Prints the text of each run that has one, beside the run's place in the table."""
    if not any(texts):
        return
    console.print(Text(f"\n{title}", style="bold"))
    place_width = len(str(len(texts)))
    text_width = max(console.width - place_width - COLUMN_GAP, 1)
    for place, text in enumerate(texts, start=1):
        if not text:
            continue
        margin = str(place).rjust(place_width) + " " * COLUMN_GAP
        for line in Text(text).wrap(console, text_width, overflow="fold"):
            console.print(Text(margin + line.plain.rstrip()))
            margin = " " * len(margin)
