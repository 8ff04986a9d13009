import numpy as np
import pytest

from trainer_app.report import show
from trainer_app.report.curves import MIN_POINTS_PER_CURVE, POINTS_PER_PAGE, thin, thin_all
from trainer_app.report.history import Series


def noise(rows):
    return Series(np.arange(rows, dtype=np.uint32), np.random.default_rng(0).random(rows))


@pytest.mark.parametrize(("rows", "points"), [(33, 32), (1000, 32), (100_003, 500)])
def test_spikes_dips_nans_and_both_ends_survive(rows, points):
    series = noise(rows)
    spike, dip, broken = rows // 3, rows - 2, rows // 3 + 1
    series.values[[spike, dip, broken]] = 50, -50, np.nan
    curve = thin(series, points)
    assert len(curve.steps) <= points
    assert {0, spike, dip, broken, rows - 1} <= set(curve.steps)
    assert list(curve.steps) == sorted(set(curve.steps))
    np.testing.assert_array_equal(curve.values, series.values[curve.steps])


def test_short_series_stay_whole_and_the_main_metric_gets_more():
    curves = thin_all({"short": noise(60), "a": noise(50_000), "z": noise(50_000)}, 3000, main_metrics=["z"])
    sizes = {name: len(curve.steps) for name, curve in curves.items()}
    assert sizes["short"] == 60
    assert sizes["z"] > 5 * sizes["a"]
    assert 2700 < sum(sizes.values()) <= 3000


def test_too_many_metrics_cost_the_last_their_curves():
    history = {f"layer{n}": noise(500) for n in range(50)} | {"val/loss": noise(500), "z": noise(500)}
    curves = thin_all(history, 3 * MIN_POINTS_PER_CURVE, main_metrics=["z"])
    assert set(curves) == {"z", "val/loss", "layer0"}
    assert sum(len(curve.steps) for curve in curves.values()) <= 3 * MIN_POINTS_PER_CURVE


def test_the_page_of_200_runs_with_many_metrics_is_under_20_mb(write_run, tmp_path):
    metrics = {f"layer{n}/grad_norm": [(row * 7) % 10 for row in range(64)] for n in range(160)}
    assert POINTS_PER_PAGE < 200 * 160 * 64 / 2  # The runs hold more than twice what the page has room for.
    first = write_run("0", metrics)
    for n in range(1, 200):
        path = write_run(str(n)) / "metrics.csv"
        path.unlink()
        path.hardlink_to(first / "metrics.csv")
    show(tmp_path, as_json=False)
    assert 12e6 < (tmp_path / "report.html").stat().st_size < 20e6
