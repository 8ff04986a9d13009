"""The schema, the YAML files and the manual say the same."""

import inspect
import re

import pytest
import pytorch_lightning as pl
import yaml

from tests.harness import ROOT
from trainer_app.config import secrets
from trainer_app.config.compare import between_nodes, flatten
from trainer_app.config.parse import parse
from trainer_app.config.schema import PASSED_ON, TAKEN_OVER
from trainer_app.config.unknown import schema_keys
from trainer_app.errors import Refused

CONF = ROOT / "conf"
MODEL = {"model": {"_target_": "x"}}


def read(name):
    content = yaml.safe_load((CONF / f"{name}.yaml").read_text())
    return {key: value for key, value in content.items() if key not in ("defaults", "hydra", "chosen")}


def defaults():
    launcher = read("launcher/ssh") | read("launcher/slurm") | read("launcher/auto")
    groups = {"trainer": read("trainer/default"), "data": read("data/custom"), "launcher": launcher}
    return read("config") | groups | {"logger": read("logger/wandb") | read("logger/csv"), "name": "run"}


def test_the_files_hold_every_key_with_the_schemas_default():
    assert set(flatten(defaults())) == set(schema_keys()) - {"model", "callbacks"}
    assert vars(parse(defaults() | MODEL)) | {"raw": None} == vars(parse(MODEL)) | {"raw": None}


def test_every_key_has_a_comment():
    for path in CONF.rglob("*.yaml"):
        text = re.sub(r"(?ms)^hydra:.*", "", path.read_text())
        bare = [line for line in text.splitlines() if re.match(r"\s*(?!defaults)\w+: [^#]+$", line)]
        assert bare == [], path


def test_the_manual_lists_every_key():
    listed = set(re.findall(r"(?m)^\| `([\w.]+)` \|", (ROOT / "docs" / "keys.md").read_text()))
    assert listed == set(schema_keys())
    assert all(f"`{name}`" in (ROOT / "docs" / "keys.md").read_text() for name in [*PASSED_ON, *TAKEN_OVER])


def test_every_argument_of_the_trainer_is_accounted_for():
    ours = {key.removeprefix("trainer.") for key in schema_keys()} | set(PASSED_ON) | set(TAKEN_OVER)
    theirs = set(inspect.signature(pl.Trainer).parameters)
    assert theirs <= ours
    assert set(PASSED_ON) <= theirs


@pytest.mark.parametrize(
    ("key", "typed", "read_as"),
    [
        ("devices", "0,2", [0, 2]),
        ("devices", "1,", [1]),
        ("devices", "4", 4),
        ("devices", -1, "auto"),
        ("devices", "AUTO", "auto"),
        ("accelerator", "GPU", "gpu"),
        ("precision", 16, "16-mixed"),
        ("precision", "BF16", "bf16-mixed"),
        ("max_steps", 1e3, 1000),
        ("max_steps", -1, None),
        ("max_steps", "500", 500),
        ("val_check_interval", "0.5", 0.5),
        ("max_time", "01:02:03:04", 93784),
        ("max_time", {"minutes": 2}, 120),
    ],
)
def test_values_as_users_type_them(key, typed, read_as):
    assert getattr(parse(MODEL | {"trainer": {key: typed}}).trainer, key) == read_as


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("devices", [0, 0]),
        ("devices", True),
        ("devices", []),
        ("max_steps", 1.5),
        ("max_time", 43200),
        ("hang_timeout", float("nan")),
    ],
)
def test_values_that_mean_nothing(key, typed):
    with pytest.raises(Refused, match=f"trainer.{key}="):
        parse(MODEL | {"trainer": {key: typed}})


def test_nodes_may_differ_in_paths_alone():
    def node(path, lr, rank):
        data = {"path": path, "train_dataset": {"files": f"{path}/train"}}
        return {"data": data, "model": {"lr": lr}, "launcher": {"node_rank": rank}, "run_dir": path}

    assert between_nodes(node("/a", 1, 0), node("/b", 2, 1)) == {"model.lr": (1, 2)}


def test_secrets_are_masked_and_come_back(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cret-value")
    monkeypatch.setenv("TOKENIZER_NAME", "an-ordinary-value")
    config = {"a": ["Bearer s3cret-value"], "b": "an-ordinary-value"}
    assert secrets.mask(config) == {"a": ["Bearer ${oc.env:MY_TOKEN}"], "b": "an-ordinary-value"}
    assert secrets.reveal(secrets.mask(config)) == config
    assert parse(secrets.mask(MODEL | {"run_dir": "s3cret-value/run"})).run_dir == "s3cret-value/run"
