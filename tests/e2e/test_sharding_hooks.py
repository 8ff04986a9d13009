"""Hooks, precisions, compiling and the memory search with a sharded model, and what is refused."""

import pytest
import torch

from tests.project import sharded, toy
from tests.sharded_oracle import Plain, arguments

slow = pytest.mark.slow
PROBE = torch.ones(1, 1, 4, dtype=torch.float64), torch.zeros(1)


def hooked(name, layout="3", network="Everything", **options):
    return [*arguments(layout, network, **options), f"model._target_=sharded_hooks.{name}"]


def gap_between(first, second):
    first, second = (torch.load(run.path / "whole.pt") for run in (first, second))
    return max((first[name].double() - second[name].double()).abs().max().item() for name in first)


def test_hooks_may_measure_call_copy_and_save_the_model(app):
    plain, untrained = Plain(), Plain(epochs=0)
    run = app.train(*hooked("Curious"))
    assert plain.gap(run) < 1e-9
    assert list(run.curve("norm").values()) == pytest.approx(plain.norms, rel=1e-6)
    assert list(run.curve("by_hand").values()) == pytest.approx(plain.norms, rel=1e-6)
    assert run.curve("weight")[1] == pytest.approx(untrained.net.first.weight.norm().item())
    assert run.curve("largest")[1] == max(each.abs().max().item() for each in untrained.net.parameters())
    assert toy.recorded(app.cwd, "statistics") == [pytest.approx(sharded.statistics(untrained.net), abs=1e-9)] * 3
    [(now, at_first, class_name)] = toy.recorded(app.cwd, "probe")
    assert [now, at_first] == pytest.approx([plain.net(*PROBE).item(), untrained.net(*PROBE).item()], abs=1e-9)
    assert class_name == "Block"
    torch.testing.assert_close(torch.load(app.cwd / "by_hand.pt"), plain.net.state_dict(), rtol=0, atol=1e-9)


@slow
@pytest.mark.parametrize("name", ["Swapping", "Thawing"])
def test_hooks_may_swap_and_freeze_weights(app, name):
    alone = app.train(*hooked(name, "1"), "trainer.strategy=ddp", into="alone")
    run = app.train(*hooked(name, "3a2"))
    assert gap_between(alone, run) < 1e-9
    assert run.curve("val/loss") == pytest.approx(alone.curve("val/loss"), abs=1e-9)
    assert Plain().gap(run) > 1e-3


@slow
@pytest.mark.parametrize(
    ("precision", "dtypes", "tolerance"),
    [
        ("32-true", ["float32", "float32"], 1e-6),
        ("bf16-mixed", ["bfloat16", "float32"], 1e-6),
        ("16-mixed", ["float16", "float32"], 1e-6),
        ("bf16-true", ["bfloat16", "bfloat16"], 2e-2),
    ],
)
def test_each_precision_trains_as_under_ddp_with_one_block_gathered(app, precision, dtypes, tolerance):
    command = [*hooked("Watching", "2", "Stack", optimizer="SGD"), f"trainer.precision={precision}"]
    run = app.train(*command)
    seen = toy.recorded(app.cwd, "seen")
    assert gap_between(run, app.train(*command, "trainer.strategy=ddp", into="ddp")) < tolerance
    one_block = sum(parameter.numel() for parameter in sharded.Block().parameters())
    for most, seen_dtypes in seen:
        assert one_block <= most < 2 * one_block
        assert seen_dtypes == [f"torch.{name}" for name in dtypes]


@slow
def test_compiling_keeps_the_run(app):
    run = app.train(*arguments("2", "NotesCompiling", epochs=1), "trainer.compile=true", seconds=220)
    assert toy.recorded(app.cwd, "compiled") == [[True] * 3] * 6
    assert Plain("NotesCompiling", epochs=1).gap(run) < 1e-9


@slow
def test_the_memory_search_goes_on_after_one_rank_fails_inside_a_unit(app):
    run = app.train(*hooked("Limited", "2"))
    assert run.plan["accumulate_grad_batches"] == 4
    assert Plain().gap(run) < 1e-9


@pytest.mark.parametrize(
    ("units", "shown"),
    [
        pytest.param(
            "Block", "3 × Block (net.blocks.0 to net.blocks.2) · 35 parameters in the root · 11 replicated", marks=slow
        ),
        pytest.param("[]", "each pass gathers the whole model", marks=slow),
        ("[net.blocks,'*.up',net.first]", "4 × Linear"),
    ],
)
def test_units_by_name(app, units, shown):
    run = app.train(*arguments("2", "Stack"), f"trainer.shard_units={units}")
    assert shown in run.said
    assert "per rank, without activations" in run.said
    assert Plain("Stack").gap(run) < 1e-9


@pytest.mark.parametrize("layout", ["2", pytest.param("1", marks=slow)])
def test_a_unit_that_matches_nothing_is_refused(app, layout):
    said = app.refused(*arguments(layout), "trainer.shard_units=[Block,Blok]")
    assert "holds Blok, which matches no module" in said
    assert "Block" in said


@slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optimizer": "LBFGS"}, "LBFGS needs whole tensors"),
        ({"optimizer": "Adafactor"}, "Adafactor needs whole tensors"),
        ({"flaw": "lazy"}, "extra.weight belongs to a lazy layer"),
        ({"flaw": "sparse"}, "extra is an embedding with sparse=True"),
        ({"flaw": "max_norm"}, "extra is an embedding with max_norm"),
        ({"flaw": "script"}, "extra is a TorchScript module"),
        ({"flaw": "ignored"}, "net.head.bias is one of the parameters that DDP is to ignore"),
        ({"flaw": "pruning"}, "ModelPruning replaces parameters"),
        ({"flaw": "outsider"}, "a tensor of shape (3,)"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(app, options, words):
    assert words in app.refused(*hooked("Flawed" if "flaw" in options else "Curious", "2", "Stack", **options))


@slow
@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("mask", "self.net.first.weight.grad.mul_"),
        ("new_head", "net.head.weight was added, removed or replaced"),
        ("number", "only some ranks read"),
        ("meta", "autograd.grad asks for the gradient of net.blocks.0"),
        ("in_place", "changes its input in place"),
        ("inside", "needed after they had been freed"),
        ("own_weights", "net.blocks.1.up.bias after its forward pass differs"),
        ("own_rate", "the learning rate differs"),
    ],
)
def test_what_only_a_step_shows_ends_the_first_step_with_its_cause(app, flaw, words):
    run = app.train(*hooked("Flawed", "2", "Stack", flaw=flaw), expect=1)
    assert words in run.said
    assert "Traceback" not in run.said
    assert run.result["global_step"] <= 1
