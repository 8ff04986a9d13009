"""Which runs are one row, and what that row and its curve say."""

import math
import os
import re
import statistics

import numpy as np
import pytest

from tests.report.conftest import diverged
from trainer_app.report import show
from trainer_app.report.find import find_runs
from trainer_app.report.reading import read_groups


@pytest.fixture
def report(tmp_path, capsys):
    """Returns the ranked table's cells by heading, for each row by its name, and the whole text."""

    def read():
        show(tmp_path, as_json=False)
        text = capsys.readouterr().out
        headings, _, *lines = [re.split(r"  +", line.strip()) for line in text.split("\n\n")[1].splitlines()]
        return {cells[1]: dict(zip(headings, cells, strict=True)) for cells in lines}, text

    return read


@pytest.fixture
def write_seeds(write_run):
    """Writes a run of one value for each seed from 0."""

    def write(name, values, metric="val/loss", **config):
        for seed, value in enumerate(values):
            write_run(f"{name}-{seed}", {metric: [value]}, config={"seed": seed, "name": name} | config)

    return write


def grouped(root):
    groups = read_groups(find_runs(root), points=0)
    return [[str(run.folder.relative_to(root)) for run in group.runs] for group in groups]


def test_the_mean_ranks_the_rows_and_json_still_lists_each_run(write_seeds, report, records):
    write_seeds("lucky", [1, 5, 6])
    write_seeds("steady", [2, 3, 4.6])
    write_seeds("single", [3.5])
    rows, text = report()
    assert [(name, row["seeds"], row["best"]) for name, row in rows.items()] == [
        ("steady-*", "3", "3.200 ± 1.3"),
        ("single-0", "1", "3.500"),
        ("lucky-*", "3", "4.000 ± 2.6"),
    ]
    assert re.search(r"3\.1 +lucky-0 +0 +finished +10 +1\.000", text)
    assert "Notes" not in text
    found = records()
    assert list(found) == ["lucky-0", "steady-0", "steady-1", "single-0", "steady-2", "lucky-1", "lucky-2"]
    assert found["lucky-1"]["config"] == {"name": "lucky", "seed": 1}


def test_a_score_that_should_rise_ranks_by_its_highest_mean(write_seeds, report):
    write_seeds("lucky", [0.9, 0.1], "margin", checkpoint={"monitor": "margin", "mode": "max"})
    write_seeds("steady", [0.6, 0.7], "margin", checkpoint={"monitor": "margin", "mode": "max"})
    assert list(report()[0]) == ["steady-*", "lucky-*"]


@pytest.mark.parametrize(
    ("config", "is_one_row"),
    [
        (lambda seed, path: {"name": f"gpt1-s{seed}"}, True),
        (lambda seed, path: {"name": f"gpt{seed:03}", "tags": ["a", f"seed={seed}"]}, True),
        (lambda seed, path: {"data": {"split_seed": seed, "folds": [{"random_state": seed}]}}, True),
        (lambda seed, path: {"model": {"out": f"{path}/samples", "save_dir": str(path)}}, True),
        (lambda seed, path: {"run_dir": f"moved/{path.name}", "model": {"out": f"moved/{path.name}/x"}}, True),
        (lambda seed, path: {"config_from": path.name, "source": path.name, "logger": {"id": path.name}}, True),
        (lambda seed, path: {"launcher": {"kind": path.name, "master_port": 7 * seed}}, True),
        (lambda seed, path: {"ckpt_path": [None, "last", f"{path}/checkpoints/last.ckpt"][seed]}, True),
        (lambda seed, path: [{}, {"imports": [], "test": False}, {"callbacks": {}}][seed], True),
        (lambda seed, path: {"init_from": f"pretrained/seed-{seed}/last.ckpt"}, True),
        (lambda seed, path: {"ckpt_path": f"others/{path.name}.ckpt"}, False),
        (lambda seed, path: {"name": path.name}, False),
        (lambda seed, path: {"model": {"layers": seed}}, False),
        (lambda seed, path: {"data": {"split_seed": seed + 5}}, False),
        (lambda seed, path: {"launcher": {"env": {"MODE": path.name}}}, False),
        (lambda seed, path: {"trainer": {"devices": 2**seed}}, False),
    ],
)
def test_which_other_keys_may_differ(write_run, tmp_path, config, is_one_row):
    for seed, name in enumerate("abc"):
        write_run(name, config={"seed": seed} | config(seed, tmp_path / name))
    assert grouped(tmp_path) == ([["a", "b", "c"]] if is_one_row else [["a"], ["b"], ["c"]])


def test_a_swept_value_that_happens_to_equal_the_seed_stays_apart(write_run, tmp_path):
    for shard in 1, 2:
        for seed in 1, 2:
            write_run(f"{shard}{seed}", config={"seed": seed, "name": f"s{seed}", "data": {"path": f"shard{shard}"}})
    assert grouped(tmp_path) == [["11", "12"], ["21", "22"]]


def test_runs_of_one_seed_and_sweeps_that_were_run_twice_stay_apart(write_run, tmp_path):
    for sweep in "after", "before":
        for seed in 0, 1:
            write_run(f"{sweep}/{seed}", config={"seed": seed})
    for name in "xy":
        write_run(name, config={"model": {"lr": 5}})
    assert grouped(tmp_path) == [["after/0", "after/1"], ["before/0", "before/1"], ["x"], ["y"]]


def test_a_seed_that_ran_several_times_counts_once(write_run, report):
    write_run("r0", {"val/loss": [2]})
    for time, (name, loss, status) in enumerate([("r3", 1, "finished"), ("r1", 4, "finished"), ("r2", 9, "failed")]):
        folder = write_run(name, {"val/loss": [loss]}, config={"seed": 1}, status=status)
        os.utime(folder / "config.yaml", (time, time))
    rows, text = report()
    assert [(row["seeds"], row["status"], row["best"]) for row in rows.values()] == [("2", "finished", "3.000 ± 1.4")]
    assert "r2 does not count" in text and "r3 does not count" in text
    assert len(re.findall(r"(?m)^1\.\d  r\d", text)) == 4


@pytest.mark.parametrize(
    ("losses", "ending", "count", "note", "loses_rank"),
    [
        ([], diverged(7), "2 of 3", "Seed 2 diverged at step 7.", True),
        ([1], diverged(17), "3", "Seed 2 diverged at step 17.", True),
        ([1, math.nan], {}, "3", "Seed 2 diverged: its last val/loss is nan.", True),
        ([], {"status": "failed", "error": "no memory"}, "2 of 3", "Seed 2 failed at step 0.", True),
        ([], {"status": "won"}, "2 of 3", "Seed 2 is damaged.", True),
        ([1], {"status": None}, "3", "Seed 2 is interrupted, at step 10.", False),
        ([], {"status": "stopped"}, "2 of 3", "Seed 2 is stopped, at step 0.", False),
        ([], {}, "2 of 3", "Seed 2 has no val/loss.", False),
    ],
)
def test_a_seed_that_did_not_end_well_is_named(write_seeds, write_run, report, losses, ending, count, note, loses_rank):
    write_seeds("risky", [1, 1])
    write_run("risky-2", {"val/loss": losses}, config={"seed": 2, "name": "risky"}, **ending)
    write_seeds("safe", [2, 2, 2])
    rows, text = report()
    assert list(rows) == (["safe-*", "risky-*"] if loses_rank else ["risky-*", "safe-*"])
    assert rows["risky-*"]["seeds"] == count
    assert note in text


def test_rows_whose_folders_have_one_pattern_are_told_apart(write_run, report):
    for number in range(4):
        write_run(f"run{number}", config={"seed": number // 2, "model": {"lr": number % 2}})
    assert list(report()[0]) == ["run0 and 1 more", "run1 and 1 more"]


def test_a_band_follows_seeds_of_different_lengths_and_logging_steps(write_run, tmp_path):
    write_run("a", {"x": [None, 1, 2, 3]})
    write_run("b", {"x": [0, None, 6, None, 10, 20]}, config={"seed": 1})
    write_run("c", {"x": [None, 8, math.inf, math.nan, None, None, math.nan]}, config={"seed": 2})
    (group,) = read_groups(find_runs(tmp_path), points=1000)
    band = group.bands["x"]
    by_step = {10: [0], 20: [1, 3, 8], 30: [2, 6], 40: [3, 8], 50: [10], 60: [20]}
    assert list(band.mean.steps) == [*by_step, 70]
    assert list(band.counts) == [*map(len, by_step.values()), 0]
    np.testing.assert_allclose(band.mean.values, [*map(statistics.mean, by_step.values()), math.nan])
    np.testing.assert_allclose(band.stds[1:4], [statistics.stdev(by_step[step]) for step in (20, 30, 40)])


def test_a_thinned_band_is_exact_at_the_steps_that_it_keeps(write_run, tmp_path):
    values = 1e6 + np.random.default_rng(0).random((3, 5000))
    for seed in range(3):
        write_run(str(seed), {"x": values[seed].tolist()}, config={"seed": seed})
    (group,) = read_groups(find_runs(tmp_path), points=500)
    band = group.bands["x"]
    kept = values[:, band.mean.steps // 10 - 1]
    assert 50 < len(band.stds) <= 100
    np.testing.assert_allclose(band.mean.values, kept.mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(band.stds, kept.std(axis=0, ddof=1), rtol=1e-6)
