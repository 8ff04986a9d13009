"""The order of a sweep's table of means."""

import math
import re

import pytest

from tests.launch.helpers import config_of
from trainer_app.commands.job import Job
from trainer_app.commands.sweep_results import JobResult, format_table
from trainer_app.protocol.messages import RunSummary
from trainer_app.protocol.outcome import Outcome


def ranking(objectives, metric="val/loss", settings="", direction=None):
    """Returns the names in the table of means, given each name's objectives. None is a job that failed."""
    results = {}
    for name, values in objectives.items():
        for seed, value in enumerate(values):
            arguments = [f"name={name}", f"seed={seed}", f"objective={metric}", *settings.split()]
            outcome = Outcome("finished", result=RunSummary(10, {metric: value}))
            if value is None:
                outcome = Outcome("failed", "no memory", "memory")
            results[f"{name}-{seed}"] = JobResult(Job(config_of(" ".join(arguments)), arguments), outcome)
    return re.findall(r"(?m)^\d+ +(\w+)-\*", format_table(results, direction))


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ({}, "low"),
        ({"metric": "val/acc"}, "high"),
        ({"metric": "margin", "settings": "checkpoint.monitor=margin checkpoint.mode=max"}, "high"),
        ({"metric": "margin", "direction": "maximize"}, "high"),
        ({"metric": "val/acc", "direction": "minimize"}, "low"),
    ],
)
def test_the_best_mean_wins_and_not_the_luckiest_seed(options, best):
    assert ranking({"wild": [0, 10], "low": [3, 4], "high": [6, 7]}, **options)[0] == best


@pytest.mark.parametrize("bad", [None, math.nan, -math.inf])
def test_a_seed_that_went_wrong_costs_its_row_the_rank(bad):
    assert ranking({"dead": [bad, bad], "risky": [1, bad], "safe": [5, 6]}) == ["safe", "risky", "dead"]


def test_jobs_without_any_objective_get_no_means():
    assert ranking({"dead": [None, None]}) == []
