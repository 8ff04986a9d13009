"""`command=report`: shows the runs under a folder as a table, a page of curves or JSON.

It never imports torch.
"""

import json
from pathlib import Path

from trainer_app.errors import Refused
from trainer_app.report.comparison import Comparison
from trainer_app.report.curves import POINTS_PER_PAGE
from trainer_app.report.find import find_runs
from trainer_app.report.page import render_page
from trainer_app.report.reading import read_groups
from trainer_app.report.terminal import print_table
from trainer_app.report.text import visible


def show(root: Path, as_json: bool) -> None:
    """Prints the table of the runs under `root`, and writes `root/report.html`.

    With `as_json` it only prints a JSON list.
    """
    shown_root = visible(str(root))
    if not root.is_dir():
        raise Refused(
            f"run_dir={shown_root} is not a folder. "
            "Give a run's folder, a sweep's, or any folder above them."
        )
    folders = find_runs(root)
    if as_json:
        comparison = Comparison(root, read_groups(folders, points=0))
        print(json.dumps(comparison.records(), indent=2, allow_nan=False))
        return
    if not folders:
        print(f"No runs under {shown_root}. Train one, or give another folder as run_dir.")
        return

    comparison = Comparison(root, read_groups(folders, POINTS_PER_PAGE))
    print_table(comparison)
    _write_page(root / "report.html", render_page(comparison))


def _write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        print(f"\nNo page of curves: cannot write {visible(str(path))}: {error.strerror}.")
    else:
        print(f"\nCurves: {visible(str(path))}")
