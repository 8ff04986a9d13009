"""`command=report`: the runs under a folder as a table, a page of curves or JSON. Never imports torch."""

import json
from pathlib import Path

from trainer_app.errors import Refused
from trainer_app.report.comparison import Comparison
from trainer_app.report.curves import POINTS_PER_PAGE
from trainer_app.report.find import find_runs
from trainer_app.report.page import render_page
from trainer_app.report.run import read_run
from trainer_app.report.terminal import print_table
from trainer_app.report.text import visible


def show(root: Path, as_json: bool) -> None:
    """Print the table of the runs under `root` and write `root/report.html`, or print only a JSON list."""
    if not root.is_dir():
        raise Refused(
            f"run_dir={visible(str(root))} is not a folder. Give a run's folder, a sweep's, or any folder above them."
        )
    folders = find_runs(root)
    points = 0 if as_json else POINTS_PER_PAGE // max(len(folders), 1)
    comparison = Comparison(root, [read_run(folder, points) for folder in folders])
    if as_json:
        print(json.dumps(comparison.records(), indent=2, allow_nan=False))
    elif not folders:
        print(f"No runs under {visible(str(root))}. Train one, or give another folder as run_dir.")
    else:
        print_table(comparison)
        _write(root / "report.html", render_page(comparison))


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        print(f"\nNo page of curves: cannot write {visible(str(path))}: {error.strerror}.")
    else:
        print(f"\nCurves: {visible(str(path))}")
