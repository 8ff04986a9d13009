import csv
import json

import pytest
import yaml

from trainer_app.report import show


def diverged(step):
    """Returns `write_run`'s arguments for a run that a NaN loss ended. tests/e2e/test_sweeps.py has a real one."""
    return {"status": "failed", "error": f"the loss is not finite (nan) in step {step}, on rank 0, for samples 1."}


@pytest.fixture
def write_run(tmp_path):
    """Writes a run under tmp_path. `metrics` holds a list per metric, for steps 10, 20, …; None is no value."""

    def write(path, metrics=None, *, config=None, status="finished", starts=((0, 1, 1, 1),), error=None):
        metrics = {"val/loss": [3.0, 1.0, 2.0]} if metrics is None else metrics
        folder = tmp_path / path
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"name": "gpt", "run_dir": str(folder), "seed": 0, "model": {"lr": 0.1}} | (config or {})
        (folder / "config.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
        keys = ("step", "num_nodes", "devices", "accumulate_grad_batches")
        plan = {"format_version": 1, "starts": [dict(zip(keys, start, strict=True)) for start in starts]}
        (folder / "plan.json").write_text(json.dumps(plan))
        rows = [[10 * n, *row] for n, row in enumerate(zip(*metrics.values(), strict=True), 1)]
        with open(folder / "metrics.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["step", *metrics], *rows])
        if status:
            result = {
                "format_version": 1,
                "status": status,
                "global_step": 10 * len(rows),
                "metrics": {},
                "error": error,
            }
            (folder / "result.json").write_text(json.dumps(result))
        return folder

    return write


@pytest.fixture
def records(tmp_path, capsys):
    """The JSON report, parsed strictly, by each run's path under tmp_path, in the printed order."""

    def read(root=tmp_path):
        show(root, as_json=True)
        found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        by_path = {record["run_dir"].removeprefix(f"{tmp_path}/"): record for record in found}
        assert len(by_path) == len(found)
        return by_path

    return read
