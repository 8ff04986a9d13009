"""Runs that earlier code stopped inside an epoch continue to the weights that that code ended on.

Never write a folder of tests/stored again, and never edit the models in tests/project/stored_*.py. If a test here
fails, a user's stopped run no longer continues as the same run. scripts/store_run.py adds a run.

All have dropout, BatchNorm, accumulation and augmented samples, in float64:

    one-rank               a `batch_sampler`, stopped in the first epoch
    three-ranks-uneven     the same on 3 ranks, which share the 11 samples of a step unevenly
    later-epoch-scheduler  2 ranks with loader workers, shuffling, AdamW, a cosine schedule and clipping
    everything             2 ranks, with every kind of state in the module, the callbacks and the data module
    first-release          2 ranks, a `batch_sampler` and a schedule, written by the release at commit 94fd152
    sharded                format 2: 3 ranks with trainer.strategy=fsdp, uneven and empty shards, AdamW and clipping
    sharded-everything     format 2: `everything` with trainer.strategy=fsdp
"""

import json
import shutil

import pytest
import torch

from tests.harness import ROOT

STORED = ROOT / "tests" / "stored"
NAMES = sorted(path.parent.name for path in STORED.glob("*/expected.json"))
# Other CPUs and versions of torch round differently, by about 1e-15 in float64.
TOLERANCE = 1e-9
# Logged values may pass through float32, where a rounding that falls the other way moves the seventh digit.
LOGGED_TOLERANCE = 1e-6


def continue_stored(app, name, **env):
    """Continues a copy of a stored run with the command that started it. Returns the run and what is expected."""
    expected = json.loads((STORED / name / "expected.json").read_text())
    if "trainer.strategy=fsdp" in expected["overrides"] and torch.__version__ < "2.10":
        pytest.skip("sharding needs torch 2.10")
    shutil.copytree(STORED / name / "run", app.cwd / "run")
    run = app.train(*expected["overrides"], env=env)
    assert f"continuing from step {expected['stopped_at']}" in run.said
    return run, expected


def weight_gap(run, expected):
    """Returns the largest difference from the expected parameters and buffers. It is NaN if any of them is."""
    weights = run.checkpoint()["state_dict"]
    assert list(weights) == list(expected["weights"])
    gaps = [
        weights[name].flatten() - torch.tensor(values, dtype=torch.float64)
        for name, values in expected["weights"].items()
    ]
    return torch.cat(gaps).abs().max().item()


def test_no_stored_run_is_missing():
    assert {"everything", "first-release", "later-epoch-scheduler", "one-rank", "three-ranks-uneven"} <= set(NAMES)
    assert {"sharded", "sharded-everything"} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_was_stopped_inside_an_epoch(name):
    expected = json.loads((STORED / name / "expected.json").read_text())
    epochs = {row["step"]: row["epoch"] for row in expected["logged"]}
    assert epochs[expected["stopped_at"]] == epochs[expected["stopped_at"] + 1]


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_continues_to_its_weights_and_logged_values(app, name):
    run, expected = continue_stored(app, name)
    assert run.result["status"] == "finished"
    assert "not restored" not in run.said
    assert weight_gap(run, expected) < TOLERANCE
    for row, expected_row in zip(run.rows, expected["logged"], strict=True):
        logged = {key: float(text) for key, text in row.items() if text and "perf/" not in key}
        assert logged == pytest.approx(expected_row, rel=LOGGED_TOLERANCE)


@pytest.mark.parametrize("flaw", ["masks", "order"])
def test_other_dropout_masks_or_another_sample_order_would_be_noticed(app, flaw):
    run, expected = continue_stored(app, "one-rank", STORED_FLAW=flaw)
    assert weight_gap(run, expected) > 1e6 * TOLERANCE
