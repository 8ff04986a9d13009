"""What the report finds and says about run folders, read from its JSON."""

import json
import math
import subprocess
import sys

import pytest

from trainer_app.errors import Refused
from trainer_app.report import show
from trainer_app.runs import lock
from trainer_app.runs.metrics import MetricsFile


def test_a_record_holds_last_best_and_the_keys_that_differ(write_run, records, tmp_path):
    metrics = {
        "val/loss": [3, 1, 2, None],
        "val/acc": [0.1, 0.9, 0.5, None],
        "perf/samples_per_second": [1, 90, 110, 500],
    }
    write_run("a", metrics, starts=[(0, 1, 2, 4), (10, 1, 2, 4), (30, 2, 2, 2)])
    write_run("b", config={"model": {"lr": 0.2, "width": 8}, "callbacks": {}})
    found = records()
    assert found["a"] == {
        "run_dir": str(tmp_path / "a"),
        "name": "gpt",
        "status": "finished",
        "error": None,
        "global_step": 40,
        "metrics": {"val/loss": 2, "val/acc": 0.5, "perf/samples_per_second": 500},
        "best": {"val/loss": 1, "val/acc": 0.9},
        "best_step": {"val/loss": 20, "val/acc": 20},
        "config": {"model.lr": 0.1},
        "throughput": {"samples_per_second": 100, "tokens_per_second": None},
        "resumes": [
            {"step": 10, "layout": "devices 2 × nodes 1 × accumulation 4", "layout_changed": False},
            {"step": 30, "layout": "devices 2 × nodes 2 × accumulation 2", "layout_changed": True},
        ],
    }
    assert found["b"]["config"] == {"model.lr": 0.2, "model.width": 8}
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("config", "order"),
    [
        ({}, "abc"),
        ({"objective": "val/acc"}, "bca"),
        ({"objective": "never/logged"}, "abc"),
        ({"checkpoint": {"monitor": "margin", "mode": "max"}}, "cab"),
        ({"checkpoint": {"monitor": "val/acc", "mode": "min"}}, "acb"),
        ({"objective": "val/acc", "checkpoint": {"monitor": "margin", "mode": "max"}}, "bca"),
    ],
)
def test_runs_are_ranked_by_the_metric_that_the_config_names(write_run, records, config, order):
    for name, loss, accuracy, margin in [("a", 1, 0.1, 5), ("b", 2, 0.9, 4), ("c", 3, 0.5, 6)]:
        write_run(name, {"val/loss": [loss], "val/acc": [accuracy], "margin": [margin]}, config=config)
    assert "".join(records()) == order


def test_the_direction_of_other_metrics_follows_their_names(write_run, records):
    higher, lower = ["val/acc1", "test/F1", "val/mAP_50"], ["val/ppl", "val/reward_loss", "top5_error", "heatmap"]
    write_run("a", {name: [1, 2] for name in [*higher, *lower, "epoch", "lr-AdamW"]})
    assert records()["a"]["best"] == dict.fromkeys(higher, 2) | dict.fromkeys(lower, 1)


def test_what_is_not_finite_is_null_and_never_best(write_run, records):
    write_run("a", {"val/loss": [-math.inf, 2, math.nan], "x": [math.nan] * 3}, config={"clip": math.inf})
    write_run("b", {"val/loss": [math.nan]})
    write_run("c", {"val/loss": [5]})
    found = records()
    assert list(found) == ["a", "c", "b"]
    assert found["a"]["metrics"] == {"val/loss": None, "x": None}
    assert found["a"]["best"] == {"val/loss": 2}
    assert found["a"]["config"] == {"clip": "Infinity"}


def test_the_result_has_the_last_word(write_run, records):
    result = {"status": "failed", "global_step": 37, "metrics": {"val/loss": None, "extra": 4}, "error": "no memory"}
    (write_run("a") / "result.json").write_text(json.dumps(result | {"format_version": 1}))
    assert records()["a"].items() >= result.items()


def test_a_run_is_running_while_another_process_holds_its_lock(write_run, records, tmp_path):
    folder = write_run("a", status=None)
    script = "import pathlib, sys, trainer_app.report as r; r.show(pathlib.Path(sys.argv[1]), True)"
    with lock.acquire(folder):
        done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, timeout=60, check=True)
    assert [(run["status"], run["global_step"]) for run in json.loads(done.stdout)] == [("running", 30)]
    assert records()["a"]["status"] == "interrupted"


def test_names_come_back_as_training_logged_them(write_run, records):
    logged = {"-elbo": 1e-300, "'quoted": 0.1 + 0.2, 'a,"b"\nc': 3.0, "损失": -4.0}
    MetricsFile(write_run("a") / "metrics.csv", through=None).add(5, logged)
    assert records()["a"]["metrics"] == logged


def test_a_killed_run_is_read_up_to_its_last_whole_row(write_run, records):
    with open(write_run("a", status=None) / "metrics.csv", "a") as file:
        file.write("40,0.")
    run = records()["a"]
    assert (run["status"], run["global_step"], run["best"]) == ("interrupted", 30, {"val/loss": 1})


@pytest.mark.parametrize("content", ["", "step,val/l", "step,val/loss\r\n"])
def test_a_run_without_rows_is_not_damaged(write_run, records, content):
    (write_run("a", status=None) / "metrics.csv").write_text(content)
    run = records()["a"]
    assert (run["status"], run["global_step"], run["metrics"]) == ("interrupted", None, {})


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("config.yaml", None, "is missing"),
        ("config.yaml", b"", "expected keys"),
        ("config.yaml", b"a: [1", "line 1"),
        ("config.yaml", b"a: !!python/name:os.getcwd", "constructor"),
        ("plan.json", b'{"format_version": 99}', "Upgrade"),
        ("plan.json", b'{"format_version": 1, "starts": [{"step": 0}]}', "'devices' is missing"),
        ("result.json", b'{"format_version": 1, "sta', "Unterminated"),
        ("result.json", b'{"format_version": 99}', "Upgrade"),
        ("result.json", b'{"format_version": 1, "status": "won"}', "'won'"),
        ("result.json", b"[]", "expected keys"),
        ("metrics.csv", b"loss\n1\n", "not step"),
        ("metrics.csv", b"step,loss\n1,two\n", "'two'"),
        ("metrics.csv", b"step,loss\n1,2,3\n", "Expected 2 columns"),
        ("metrics.csv", b"step,loss\n,2\n", "no step"),
        ("metrics.csv", b"\xff\xfe\n", "utf-8"),
    ],
)
def test_a_damaged_run_gives_its_reason_and_hides_no_other(write_run, records, tmp_path, capsys, name, content, reason):
    path = write_run("a") / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    write_run("b")
    found = records()
    assert [(key, run["status"]) for key, run in found.items()] == [("b", "finished"), ("a", "damaged")]
    assert found["a"]["error"].startswith(name) and reason in found["a"]["error"]
    assert found["b"]["config"] == {}
    show(tmp_path, as_json=False)
    assert reason in capsys.readouterr().out


def test_runs_are_found_at_any_depth_once_and_not_inside_runs(write_run, records, tmp_path):
    for path in ["one", "one/wandb/files", "deep/sweep/job", "deep/sweep/.submitit/x"]:
        write_run(path)
    (tmp_path / "deep/sweep/multirun.yaml").touch()
    (tmp_path / "deep/config.yaml").write_text("stray: 1")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    (tmp_path / "same").symlink_to(tmp_path / "one")
    (tmp_path / "half/logs").mkdir(parents=True)
    (tmp_path / "half/config.yaml").write_text("name: half")
    assert set(records()) == {"one", "deep/sweep/job", "half"}
    assert set(records(tmp_path / "one")) == {"one"}


def test_an_empty_folder_says_so(tmp_path, records, capsys):
    assert records() == {}
    show(tmp_path, as_json=False)
    assert capsys.readouterr().out.startswith(f"No runs under {tmp_path}")
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(Refused, match="absent is not a folder"):
        show(tmp_path / "absent", as_json=False)


def test_torch_is_never_imported_and_plotly_only_for_the_page(write_run, tmp_path):
    write_run("a")
    script = """
import pathlib, sys
from trainer_app.report import show
from trainer_app.runs import lock
from trainer_app.runs.metrics import MetricsFile
for as_json in (True, False):
    show(pathlib.Path(sys.argv[1]), as_json)
    print(sorted({"torch", "plotly"} & sys.modules.keys()), file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=60)
    assert done.stderr.splitlines() == ["[]", "['plotly']"]
