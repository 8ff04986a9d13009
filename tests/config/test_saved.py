"""What evaluate and predict take from a run's saved config, and what is typed on top of it."""

import copy

import pytest
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra

from trainer_app.config import compose, saved
from trainer_app.config.compare import flatten
from trainer_app.errors import Refused

SAVED = {
    "seed": 7,
    "name": "trained",
    "model": {
        "_target_": "my.Net",
        "width": 8,
        "bias": None,
        "sizes": [1, 2],
        "head": {"_target_": "my.Head", "depth": 2, "norm": {"_target_": "my.Norm", "eps": 0.1}},
    },
    "data": {"path": "/old", "train_dataset": {"_target_": "my.Set", "file": "/old/train"}, "val_dataset": None},
    "callbacks": {"average": {"_target_": "my.Average"}},
    "trainer": {"precision": "64-true", "devices": 4},
}
GIVEN = {
    "seed": 0,
    "name": "gpt",
    "model": {"_target_": "default.Model", "lr": 0.5},
    "data": {"path": None},
    "callbacks": {},
    "trainer": {"precision": "32-true", "devices": 1},
}


def adopt(*arguments, stored=SAVED, given=GIVEN):
    return saved.adopt(stored, given, ["--config-dir", "conf", "command=evaluate", *arguments])


@pytest.mark.parametrize(
    ("typed", "for_hydra"),
    [
        ("command=evaluate model.a=1 +data.b=2 ~model.c seed=1", "command=evaluate ++model.a=1 ++data.b=2 seed=1"),
        ("-m command=predict model.a=1,2", "-m command=predict ++model.a=1,2"),
        ("command=predict model=gpt model.a=1 data.b=2", "command=predict model=gpt model.a=1 ++data.b=2"),
        ("command=evaluate experiment=digits model.a=1", None),
        ("command=evaluate model.a=[", None),
        ("model.a=1 ~data.b", None),
    ],
)
def test_the_first_composition_accepts_any_key_of_the_runs_model_and_data(typed, for_hydra):
    assert saved.deferred(typed.split()) == (for_hydra or typed).split()


@pytest.mark.parametrize(
    ("typed", "from_sweeper", "expected"),
    [
        ("command=predict model.a=1,2 ~data.b", "command=predict ++model.a=2", "command=predict model.a=2 ~data.b"),
        ("command=predict ~model.a +model.a=1,2", "command=predict ++model.a=1", "command=predict ~model.a +model.a=1"),
        ("++model.a=1,2 ~data.b", "++model.a=1 ~data.b", "++model.a=1 ~data.b"),
    ],
)
def test_a_job_of_a_sweep_gets_its_overrides_back_as_typed(typed, from_sweeper, expected):
    assert saved.as_typed(from_sweeper.split(), ["-m", *typed.split()]) == expected.split()


def test_the_run_gives_what_defines_its_weights_and_not_its_layout():
    assert adopt() == SAVED | {"trainer": {"precision": "64-true", "devices": 1}}


@pytest.mark.parametrize("key", ["model", "data", "seed", "name", "callbacks", "trainer"])
def test_what_is_typed_whole_is_not_taken_from_the_run(key):
    assert adopt(f"{key}=chosen")[key] == GIVEN[key]


def test_an_experiment_takes_nothing_from_the_run():
    assert adopt("experiment=digits", "model.width=3") == GIVEN


@pytest.mark.parametrize(
    ("typed", "changes", "removed"),
    [
        ("model.width=3", {"width": 3}, []),
        ("+model.width=3", {"width": 3}, []),
        ("+model.new.key=3", {"new.key": 3}, []),
        ("model.sizes=[5]", {"sizes": [5]}, []),
        ("model.sizes.1=5", {"sizes": [1, 5]}, []),
        ("~model.width", {}, ["width"]),
        ("~model.bias", {}, ["bias"]),
        ("~model.width +model.width=3", {"width": 3}, []),
        ("model.bias={size:2}", {"bias.size": 2}, ["bias"]),
        ("model.head={depth:3,extra:1}", {"head.depth": 3, "head.extra": 1}, []),
        ("model.head={_target_:my.Head,depth:3}", {"head.depth": 3}, []),
        ("model.head={norm:{_target_:my.Other}}", {"head.norm._target_": "my.Other"}, ["head.norm.eps"]),
    ],
)
def test_overrides_go_on_top_of_the_runs_model(typed, changes, removed):
    before = copy.deepcopy(SAVED)
    expected = {key: value for key, value in flatten(SAVED["model"]).items() if key not in removed} | changes
    assert flatten(adopt(*typed.split())["model"]) == expected
    assert before == SAVED


@pytest.mark.parametrize("typed", ["model.widht=3", "~model.widht", "model.widht={a:1}"])
def test_a_key_that_the_run_lacks_is_refused_with_the_runs_nearest(typed):
    with pytest.raises(Refused, match=r"unknown key model\.widht\.\nDid you mean model\.width"):
        adopt(typed)


def test_a_key_under_a_null_node_needs_a_plus():
    with pytest.raises(Refused, match="unknown key data.val_dataset._target_"):
        adopt("data.val_dataset._target_=my.Set")
    assert adopt("+data.val_dataset._target_=my.Set")["data"]["val_dataset"] == {"_target_": "my.Set"}


def test_paths_follow_data_path():
    assert adopt("data.path=/new")["data"]["train_dataset"]["file"] == "/new/train"


@pytest.mark.parametrize("text", ["${oc.env:MY_TOKEN}", "${seed}", "${", r"\${a}", r"a\\${b}\\", "???", "1e3"])
def test_a_saved_text_is_never_interpreted(text):
    stored = SAVED | {"model": SAVED["model"] | {"note": text, "notes": [text]}}
    assert adopt("model.width=3", stored=stored)["model"] == stored["model"] | {"width": 3}


def test_an_interpolation_has_the_value_that_it_had_where_it_was_typed():
    given = GIVEN | {"model": {"width": "5", "head": {"depth": "${oc.env:MY_TOKEN}"}}}
    model = adopt("model.width=${oc.env:ONLY_THERE}", "model.head={depth:${oc.env:MY_TOKEN}}", given=given)["model"]
    assert model["width"] == "5"
    assert model["head"] == SAVED["model"]["head"] | {"depth": "${oc.env:MY_TOKEN}"}


def test_hydra_is_left_as_it_was_found():
    adopt("model.width=3")
    assert not GlobalHydra.instance().is_initialized()
    with initialize_config_dir(str(compose.CONF), version_base="1.3"):
        running = GlobalHydra.instance().hydra
        assert adopt("model.width=3")["model"]["width"] == 3
        assert GlobalHydra.instance().hydra is running
