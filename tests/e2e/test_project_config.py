"""A config as Hydra projects write it: resolvers, mappings read by attribute, links, and the run's folder."""

import shutil

import pytest
import yaml
from omegaconf import OmegaConf

from tests.oracle import Plain, arguments, layout
from tests.project.toy import recorded

KEEPS = arguments(model="configured.Keeps", epochs=1)
WITH_DATA_MODULE = ["model=custom", "data=custom", "+data.module._target_=configured.Data", "data.num_workers=0"]


def quoted(key, value):
    return f'{key}="{value}"'


def saved(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("logger=null", "Use logger=csv"),
        ("callbacks=null", "choose from"),
        ("+model.width=${datamodule:num-classes}", "must name one attribute"),
    ],
)
def test_what_names_nothing_is_refused(app, typed, words):
    assert words in app.refused(*arguments(), typed)


def test_changes_to_a_dictconfig_survive_a_resume(app):
    task = [*arguments(model="configured.ConfigArgument"), "+model.cfg.optimizer.lr=0.02", "+model._convert_=none"]
    app.train(*task, env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    app.train(*task)
    assert recorded(app.cwd, "steps") == [10]


def test_changes_to_hyperparameters_survive_a_resume(app):
    task = arguments(model="configured.CountsInHyperparameters")
    app.train(*task, env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    app.train(*task)
    assert recorded(app.cwd, "steps") == [10]


def test_a_mapping_is_read_by_attribute_and_survives_a_resume(app):
    task = [*arguments(model="configured.ConfigArgument"), "+model.cfg.optimizer.lr=0.02", *layout("2")]
    app.train(*task, env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    assert Plain(lr=0.02).gap(app.train(*task)) < 1e-9
    assert all(entry["is_dict"] for entry in recorded(app.cwd, "cfg"))
    assert recorded(app.cwd, "steps") == [10, 10]


@pytest.mark.parametrize(("mode", "name", "status"), [("none", "DictConfig", 0), ("all", "dict", 1)])
def test_convert_is_honoured(app, mode, name, status):
    task = [*arguments(model="configured.ConfigArgument"), "+model.cfg.optimizer.lr=0.02"]
    app.train(*task, f"+model._convert_={mode}", expect=status)
    assert recorded(app.cwd, "cfg")[0]["type"] == name


def test_a_mapping_still_goes_wherever_a_dict_does(app):
    layer = "+model.cfg.layer={_target_:torch.nn.Linear,in_features:2}"
    app.train(*arguments(model="configured.TreatsItAsADict", epochs=1), layer, "+model._recursive_=false")
    cfg = {"layer": {"_target_": "torch.nn.Linear", "in_features": 2}}
    assert recorded(app.cwd, "cfg") == [[3, cfg, cfg, cfg]]


def test_a_resolver_and_a_variable_that_a_module_provides(app):
    task = [*arguments(), quoted("+model.lr", "${eval:'${oc.env:REGISTERS_RATE} * 2'}"), *layout("2")]
    assert "imports=[my.module]" in app.refused(*task)
    assert Plain(lr=0.1).gap(app.train(*task, "imports=[registers]")) < 1e-9
    plan = app.run(*task, "imports=registers", "command=plan", "format=json")
    assert yaml.safe_load(plan.out)["world_size"] == 2  # and nothing that the module prints


def test_a_sweep_over_what_a_resolver_reads(app):
    task = [
        *arguments(epochs=1),
        "imports=[registers]",
        quoted("+model.lr", "${eval:'${seed} / 100'}"),
        "name=a${now:%f}",
    ]
    app.run("-m", *task, "seed=1,2", "run_dir=sweep")
    first, second = (saved(app[f"sweep/seed-{seed}"]) for seed in (1, 2))
    assert (first["model"]["lr"], second["model"]["lr"]) == (0.01, 0.02)
    assert first["name"] == second["name"]


def test_what_resolvers_give_is_stored_and_a_secret_is_not(app):
    values = ["+model.pair=${eval:'1, 2'}", "+model.cls=${fraction_class:}", "+model.key=${oc.env:REGISTERS_TOKEN}"]
    run = app.train(*KEEPS, "imports=[registers]", *values)
    expected = {"pair": "[1, 2]", "cls": "<class 'fractions.Fraction'>", "key": "'loaded-from-a-dotenv-file'"}
    assert recorded(app.cwd, "arguments") == [expected]
    assert not any(b"dotenv-file" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (["imports=[nowhere]", "+model.a=${eval:1}"], "there is no module nowhere"),
        (["imports=[nowhere]"], "there is no module nowhere"),
        (["imports=[my/file.py]"], "It must be a list of modules"),
        (["imports=[registers]", "+model.a=${eval:'object()'}"], "model.a resolves to a object"),
        (
            ["imports=[registers]", quoted("+model.a", "${eval:'512 // ${trainer.devices}'}")],
            "set data.global_batch_size",
        ),
        (
            ["imports=[registers]", quoted("+model.a", "${last_name:${run_dir}}")],
            "model.a is computed from the run's folder",
        ),
        (["run_dir=${run_dir}/x"], "run_dir refers to itself"),
        (["+launcher.env.OUT=${run_dir}/x"], "Give run_dir"),
        (["+model.a=${oc.env:REGISTERS_RATE}"], "imports=[my.module]"),
    ],
)
def test_what_cannot_be_resolved_is_refused(app, typed, words):
    assert words in app.refused(*KEEPS, *typed)


def test_a_module_that_fails_on_import_is_named(app):
    (app.cwd / "broken.py").write_text("\nraise ValueError('no data root')\n")
    failed = app.run(*KEEPS, "imports=[broken]", "+model.a=${eval:1}", expect=1)
    assert "importing broken raised ValueError: no data root" in failed.err
    assert "broken.py:2" in failed.err


@pytest.mark.parametrize("folder", ["${run_dir}", "${hydra:runtime.output_dir}", "${paths.out}"])
def test_the_folder_that_was_chosen_for_the_user(app, folder):
    paths = ["+paths.out=${hydra:runtime.output_dir}"] if "paths" in folder else []
    app.run(*KEEPS, *paths, f"+model.out={folder}/sample.txt", *layout("2x1"))
    (sample,) = app.cwd.glob("outputs/*/*/sample.txt")
    stored = yaml.safe_load((sample.parent / "config.yaml").read_text())["model"]["out"]
    assert app.cwd / stored == sample


def test_each_job_of_a_sweep_gets_its_own_folder(app):
    app.run("-m", *KEEPS, "+model.out=${run_dir}/sample.txt", "seed=1,2", "run_dir=sweep")
    assert sorted(path.parent.name for path in app.cwd.rglob("sample.txt")) == ["seed-1", "seed-2"]


def test_a_run_that_refers_to_its_folder_continues_after_a_move(app):
    task = [*arguments(model="configured.Keeps"), "+model.out=${hydra:runtime.output_dir}/sample.txt"]
    app.train(*task, env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    shutil.move(app.cwd / "run", app.cwd / "moved")
    assert Plain().gap(app.train(*task, into="moved")) < 1e-9
    assert (app.cwd / "moved" / "sample.txt").exists()


def test_a_run_that_stored_the_folder_itself_continues(app):
    task = arguments(model="configured.Keeps")
    app.train(*task, f"+model.out={app.cwd}/sample.txt", env={"TOY_FAULT": "SIGTERM:2:0"}, expect=143)
    assert Plain().gap(app.train(*task, "+model.out=${hydra:runtime.output_dir}/sample.txt")) < 1e-9


def test_a_resolver_computes_with_a_folder_that_was_given(app):
    app.train(*KEEPS, "imports=[registers]", quoted("+model.a", "${last_name:${run_dir}}"), into="runs/first")
    assert recorded(app.cwd, "arguments") == [{"a": "'first'"}]


@pytest.mark.parametrize("convert", [[], ["+model._convert_=none"]])
def test_links_to_the_built_data_module(app, convert):
    links = ["+model.dims=${datamodule:dims}", "+model.shape=${datamodule:shape}", "+model.tag=w${datamodule:width}"]
    app.train(*WITH_DATA_MODULE, "model._target_=configured.Keeps", *links, *convert, "trainer.max_steps=1")
    assert recorded(app.cwd, "arguments") == [{"dims": "(4, 1)", "shape": "Shape(rows=50)", "tag": "'w16'"}]


def test_texts_stay_texts(app):
    run = app.train(*KEEPS, "+model.template='\\${x.y}'", "+model.tag='1e-4'")
    assert recorded(app.cwd, "arguments") == [{"template": "'${x.y}'", "tag": "'1e-4'"}]
    assert OmegaConf.load(run.path / "config.yaml").model.tag == "1e-4"


def test_a_link_to_a_data_set_leaves_the_run_the_same(app):
    width = "+model.width={_target_:builtins.len,_args_:['${datamodule:val_dataset}']}"
    assert Plain(val=16).gap(app.train(*arguments(val=16), width, *layout("2"))) < 1e-9


def test_a_link_to_what_setup_makes_is_refused(app):
    message = app.refused(*WITH_DATA_MODULE, "model._target_=toy.Net", "+model.width=${datamodule:too_late}")
    assert "model.width=${datamodule:too_late} is not there" in message
    assert "setup() has not run yet" in message


def test_a_projects_own_conf_is_refused_with_a_pointer_to_import(app):
    (app.cwd / "conf" / "trainer").mkdir(parents=True)
    (app.cwd / "conf" / "trainer" / "default.yaml").write_text("_target_: pytorch_lightning.Trainer\n")
    (app.cwd / "conf" / "config.yaml").write_text("defaults: [{trainer: default}]\n")
    assert "command=import source=conf/config.yaml" in app.refused("--config-dir", "conf")
    assert "command=import source=conf/config.yaml" in app.refused("-cd", "conf", "--config-name=config")


@pytest.mark.parametrize("key", ["model.lora=8", "model.lora.rank=8", "data.train_dataset.stride=2"])
def test_no_plus_is_advised_for_a_key_that_a_recipe_does_not_take(app, key):
    message = app.refused(key, "command=plan")
    assert "+" not in message
    assert "takes" in message or "Did you mean" in message


def test_the_advice_for_an_added_key_that_does_not_fit(app):
    assert "Leave +model.lora out" in app.refused("+model.lora=8")


def test_the_plan_counts_epochs(app):
    assert "· 2 epochs\n" in app.run("command=plan", "trainer.max_epochs=2").out
