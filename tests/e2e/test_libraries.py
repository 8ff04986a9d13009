"""Real libraries' samplers, transforms and models are the same run on any layout."""

import json

import pytest

from tests.oracle import layout
from tests.recipes.finetune.test_finetune import tiny  # noqa: F401
from tests.stock import gap, ours

pytestmark = pytest.mark.slow


def test_pytorch_geometrics_sampler_keeps_its_budget_on_two_ranks(app):
    run = ours(app, "libraries.Graphs", "data.microbatches_per_step=2", *layout("2"))
    lines = [line for file in app.cwd.glob("batches.*") for line in file.read_text().splitlines()]
    batches = {tuple(map(int, line.split())) for line in lines}  # A padding batch repeats one.
    assert 15 < max(nodes for nodes, *_ in batches) <= 20
    assert sorted(number for _, *numbers in batches for number in numbers) == list(range(40))
    [alone] = ours(app, "libraries.Graphs", "data.microbatches_per_step=2", into="alone").ends
    assert gap(alone, run.ends[0]) < 1e-12


def test_a_monai_transform_draws_the_same_on_any_layout(app):
    batch = "data.global_batch_size=8"
    [alone] = ours(app, "libraries.Augmented", batch, into="alone").ends
    ours(app, "libraries.Augmented", batch, "data.num_workers=2", *layout("2"), stop=4)
    assert gap(alone, ours(app, "libraries.Augmented", batch, *layout("1a3")).ends[0]) < 1e-12
    assert gap(alone, ours(app, "libraries.Augmented", batch, "seed=1", into="other").ends[0]) > 1e-4


def test_fine_tuning_with_the_models_own_dropout_has_one_curve_on_one_and_three_ranks(app, tiny):  # noqa: F811
    lines = [json.dumps({"text": "abc " * (1 + number % 7)}) for number in range(50)]
    (app.cwd / "lines.jsonl").write_text("\n".join(lines))
    job = ["experiment=finetune", f"model.pretrained={tiny}", "data.path=lines.jsonl", "data.global_batch_size=12"]
    job += ["model.lr=0.02", "trainer.max_steps=6", "trainer.log_every_n_steps=1", "data.num_workers=0"]
    fixed = "data.microbatches_per_step=3"
    one = app.train(*job, fixed, into="one").curve("train/loss")
    assert len(one) == 6
    assert app.train(*job, fixed, *layout("3"), into="three").curve("train/loss") == pytest.approx(one, rel=1e-5)
    without = app.train(*job, into="without")
    assert without.curve("train/loss") != pytest.approx(one, rel=1e-5)
    assert "set data.microbatches_per_step=1" in without.said
