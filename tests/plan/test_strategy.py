"""What `command=plan` says of the strategy, and of options that it has no use for."""

import json

import pytest

FSDP = "trainer.strategy=fsdp"
TWO_NODES = "trainer.num_nodes=2 launcher=local"
DDPS_OPTIONS = "trainer.compress_gradients=true trainer.bucket_cap_mb=5"
FSDPS_OPTIONS = "trainer.shard_within=node trainer.shard_units=[Block]"


@pytest.mark.parametrize(
    ("overrides", "strategy", "notes"),
    [
        (
            f"trainer.devices=2 {DDPS_OPTIONS} {FSDPS_OPTIONS}",
            "ddp over",
            ["shard_within has no", "shard_units has no"],
        ),
        (
            f"trainer.devices=2 {FSDP} {DDPS_OPTIONS}",
            "fsdp over",
            ["bucket_cap_mb has no", "compress_gradients has no"],
        ),
        (f"trainer.devices=2 {TWO_NODES} {FSDP} {FSDPS_OPTIONS}", "fsdp within each node over", []),
        (f"trainer.devices=1 {TWO_NODES} {FSDP} {FSDPS_OPTIONS} {DDPS_OPTIONS}", "ddp over", ["nothing is sharded"]),
        (f"trainer.devices=1 {FSDP}", "one process", ["nothing is sharded"]),
    ],
)
def test_the_plan_names_the_strategy_and_what_has_no_effect(app, overrides, strategy, notes):
    lines = app.run("command=plan", *overrides.split()).out.splitlines()
    assert f" · {strategy}" in lines[0]
    shown = [line for line in lines if line.startswith("note")]
    assert all(note in line for note, line in zip(notes, shown, strict=True))


def test_only_a_sharded_plan_has_the_strategy_in_its_json(app):
    plain, sharded = (json.loads(app.run("command=plan", "format=json", *more).out) for more in ([], [FSDP]))
    assert sharded == plain | {"strategy": "fsdp", "shard_within": "job"} != plain
