"""The table in the terminal. Cells are `Text`, so that nothing in a name is read as markup."""

import sys

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainer_app.report.columns import Column, Columns
from trainer_app.report.comparison import Comparison
from trainer_app.report.rows import Row, notes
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
    """Prints the ranked rows, and then the runs behind the rows that are means over seeds."""
    console = _make_console()
    rows = comparison.rows
    seeds = [seed for row in rows for seed in row.seeds]

    console.print(Text(visible(comparison.headline())), end="\n\n")
    settings = Columns(comparison, rows).settings(comparison.differing_keys)
    if seeds:
        settings = [column for column in settings if len(set(column.texts)) > 1]
    _print_rows(console, comparison, rows, settings)
    warnings = {row.place: " ".join(notes(row, comparison.main_metric)) for row in rows}
    _print_list(console, "Notes", warnings)

    if seeds:
        console.print(Text("\nEach seed", style="bold"))
        settings = Columns(comparison, seeds).settings(_keys_that_differ_in_a_row(comparison))
        _print_rows(console, comparison, seeds, settings)

    errors = {}
    losses = {}
    for row in rows:
        for single in row.seeds or [row]:
            run = single.runs[0]
            errors[single.place] = one_line(run.error or "")
            losses[single.place] = "; ".join(node.describe() for node in run.lost_nodes)
    _print_list(console, "Lost nodes", losses)
    _print_list(console, "Errors", errors)


def _keys_that_differ_in_a_row(comparison: Comparison) -> list[str]:
    def differs(key: str, row: Row) -> bool:
        return any(run.config.get(key) != row.runs[0].config.get(key) for run in row.runs)

    keys = comparison.differing_keys
    return [key for key in keys if any(differs(key, row) for row in comparison.rows)]


def _print_rows(
    console: Console, comparison: Comparison, rows: list[Row], settings: list[Column]
) -> None:
    """Prints a table. Config keys that do not fit go below it, and nothing is cut."""
    columns = Columns(comparison, rows)
    names = [columns.places(), columns.labels()]
    essential, optional = _results(comparison, columns)

    shown = names + settings + essential
    settings_fit = _width(shown) <= console.width
    if not settings_fit:
        shown = names + essential
    for column in optional:
        if _width([*shown, column]) <= console.width:
            shown.append(column)

    console.print(_build_table(shown))
    if not settings_fit:
        overrides = {row.place: _as_overrides(settings, index) for index, row in enumerate(rows)}
        _print_list(console, "Keys that differ", overrides)


def _make_console() -> Console:
    if sys.stdout.isatty():
        return Console()
    return Console(width=UNLIMITED_WIDTH)


def _results(comparison: Comparison, columns: Columns) -> tuple[list[Column], list[Column]]:
    """Returns the columns that are always shown, and those that are added where there is room."""
    counts = columns.counts()
    essential = [*counts, columns.statuses(), columns.steps()]
    optional = []
    if comparison.main_metric is not None:
        essential.append(columns.best(comparison.main_metric, "best"))
        optional.append(columns.last(comparison.main_metric, "last"))
    speeds = columns.speeds()
    optional += speeds[:1]
    if not counts:
        # Without standard deviations, these are narrow enough for any terminal.
        essential += optional
        optional = []

    optional += speeds[1:]
    for metric in comparison.scores[1 : 1 + MAX_FURTHER_METRICS]:
        optional.append(columns.last(metric, title=metric))
    return essential, optional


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


def _print_list(console: Console, title: str, texts: dict[str, str]) -> None:
    """Prints the text of each row that has one, beside the row's place in the table."""
    if not any(texts.values()):
        return
    console.print(Text(f"\n{title}", style="bold"))
    place_width = max(map(len, texts))
    text_width = max(console.width - place_width - COLUMN_GAP, 1)
    for place, text in texts.items():
        if not text:
            continue
        margin = place.rjust(place_width) + " " * COLUMN_GAP
        for line in Text(visible(text)).wrap(console, text_width, overflow="fold"):
            console.print(Text(margin + line.plain.rstrip()))
            margin = " " * len(margin)
