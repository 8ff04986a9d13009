"""Which modules become units, and how their parameters are placed."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.project import sharded
from trainer_app.errors import Refused
from trainer_app.training.parallel.fsdp import units
from trainer_app.training.parallel.fsdp.plan import make_plan
from trainer_app.training.parallel.fsdp.scratch import Scratch


def module(**children):
    made = nn.Module()
    for name, child in children.items():
        made.add_module(name, child)
    return made


def pair():
    return nn.ModuleList([sharded.Block(), sharded.Block()])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (sharded.Stack(), ["blocks.0", "blocks.1", "blocks.2"]),
        (module(layers=nn.ModuleList([pair(), pair()])), [f"layers.{a}.{b}" for a in "01" for b in "01"]),
        (module(down=sharded.Block(), up=sharded.Block(), norm=nn.LayerNorm(3)), ["down", "up"]),
        (module(tokens=nn.Embedding(3, 3), places=nn.Embedding(3, 3), body=pair()), ["body.0", "body.1"]),
        (module(first=nn.Linear(9, 9), second=nn.Conv1d(9, 9, 1), last=nn.Linear(1, 1)), ["first", "second"]),
        (module(body=nn.ModuleList([sharded.Block()] * 3), tail=pair()), ["tail.0", "tail.1"]),
    ],
)
def test_auto_finds_the_repeated_blocks_or_else_the_large_layers(model, expected):
    assert units.find_repeated(model) == expected


def test_a_stage_with_most_of_the_model_is_divided_into_its_blocks():
    stages = [nn.Sequential(*(sharded.Block() for _ in range(depth))) for depth in (2, 5)]
    assert units.find_repeated(nn.Sequential(*stages)) == ["0", *(f"1.{number}" for number in range(5))]


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("Block", 3), ("*lock", 3), ("tests.project.sharded.Block", 3), ("blocks", 3), ("blocks.*", 3), ("*.up", 3)]
    + [("blocks.[01].down", 2), ("head", 1)],
)
def test_names_globs_and_classes(pattern, count):
    assert len(units.find_named(sharded.Stack(), [pattern])) == count


@pytest.mark.parametrize("pattern", ["block", "up", "blocks.3", "Tanh", ""])
def test_a_name_that_matches_nothing_with_parameters(pattern):
    with pytest.raises(Refused, match="first, head, blocks"):
        units.find_named(sharded.Stack(), [pattern])


def test_a_weight_that_is_tied_across_units_goes_to_the_root():
    owners = units.owners(sharded.Everything(), ["blocks.1", "blocks.2", "blocks.2.up"])
    names = ["blocks.1.down.weight", "blocks.1.down.bias", "blocks.2.up.bias", "blocks.0.gate"]
    assert [owners[name] for name in names] == ["", "blocks.1", "blocks.2.up", ""]


def test_what_is_replicated():
    model = sharded.Everything()
    model.blocks[0].norm.half()

    def replicated(precision, ranks):
        plan = make_plan(model, SimpleNamespace(shard_units="auto"), precision, ranks)
        return {name for name, each in plan.placements.items() if not each.is_cut and name.startswith("blocks.0.")}

    always = {"blocks.0.gate"}
    norm = {"blocks.0.norm.weight", "blocks.0.norm.bias"}
    assert replicated("64-true", 2) == always
    assert replicated("32-true", 2) == always | norm
    assert replicated("64-true", 4) == always | {"blocks.0.up.weight", "blocks.0.up.bias"}
    assert replicated("bf16-mixed", 2) == always | norm | {"blocks.0.up.bias", "blocks.0.down.bias"}


def test_a_scratch_block_is_not_used_again_while_a_view_of_it_lives():
    scratch = Scratch()
    scratch.block_bytes = 64
    cpu = torch.device("cpu")
    view = scratch.empty(8, torch.float32, cpu).view(2, 4).detach()
    address = view.data_ptr()
    other = scratch.empty(8, torch.float32, cpu)
    assert other.data_ptr() != address
    del view
    assert scratch.empty(4, torch.float64, cpu).data_ptr() == address
