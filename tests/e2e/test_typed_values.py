"""A text stays as it was typed, whatever Hydra, submitit or Slurm would read in it."""

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from tests.launch.helpers import check, table, witness, witnessed
from tests.oracle import arguments
from trainer_app.commands.job import quoted
from trainer_app.config import verbatim

NUMBERS = [
    "1.10",
    "2026_12_26",
    "1e3",
    "+5",
    ".5",
    "1.",
    "-0",
    "Inf",
    "NaN",
    "0.1",
    "12",
    "007",
    "1__0",
    "1e",
    "-.5E+1_0",
]


def read(override):
    return OverridesParser.create().parse_override(override).value()


def test_a_folder_named_like_a_number_is_not_its_neighbours(app):
    app.train(*arguments(epochs=1), into="1.1")
    for name in "1.10", "2026_12_26":
        run = app.train(*arguments(), into=name)
        check(run, "local", 1, 1)
        assert "warning" not in run.said
    assert app["1.1"].result["global_step"] == 5
    app.run("command=evaluate", "run_dir=1.10")
    assert (app["1.10"].path / "evaluate-val.json").exists()


def test_other_texts_stay_as_typed(app):
    typed = ["name=1e3", "data.path=2026_12_26", "+launcher.env.VERSION=1.10", "+launcher.env={FLAG:True}"]
    app.run(*arguments(), *typed, witness("VERSION", "FLAG"), "hydra.run.dir=2.50")
    stored = yaml.safe_load((app["2.50"].path / "config.yaml").read_text())
    assert (stored["name"], stored["data"]["path"]) == ("1e3", "2026_12_26")
    assert witnessed(app, "VERSION") + witnessed(app, "FLAG") == ["1.10", "True"]


def test_swept_texts_stay_as_typed(app):
    done = app.run("-m", *arguments(), "+launcher.env.V=1.1,1.10", witness("V"), "hydra.sweep.dir=3.10")
    assert witnessed(app, "V") == ["1.1", "1.10"]
    assert list(table(done.out)) == ["launcher.env.V-1.1", "launcher.env.V-1.10"]
    check(app["3.10/launcher.env.V-1.10"], "local", 1, 1)


def test_slurms_keys_stay_as_typed(app):
    typed = ["launcher.account=2026_01", "launcher.exclude=[1.10,b]", "+launcher.sbatch.comment=1e3"]
    said = app.run("command=plan", "launcher=slurm", *typed, "+launcher.sbatch.exclusive=True").out
    for option in "account=2026_01", "exclude=1.10,b", "comment=1e3", "exclusive":
        assert f"#SBATCH --{option}\n" in said


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_number_from_a_file_gets_a_warning(app, tmp_path, flags):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    (tmp_path / "conf" / "experiment" / "a.yaml").write_text("# @package _global_\nrun_dir: 1.10\n")
    command = [*flags, "--config-dir", tmp_path / "conf", "experiment=a", "command=plan"]
    said = app.run(*command).err
    assert "the folder is 1.1." in said and "Quote it" in said
    assert not app.run(*command, "run_dir=5").err


@pytest.mark.slow
def test_submitit_local_expands_nothing_in_the_folder(app):
    app.run("-m", *arguments(), "hydra/launcher=submitit_local", "run_dir=a%j%a\\b")
    check(app["a%j%a\\b/job"], "local", 1, 1)
    assert [path.name for path in app.cwd.iterdir()] == ["a%j%a\\b"]


@pytest.mark.parametrize("text", NUMBERS)
def test_numbers_are_read_as_hydra_reads_them(text):
    assert str(read(verbatim.quote(f"name={text}"))) == text
    theirs = read(f"seed={text}")
    assert repr(verbatim.read_number(text)) == repr(None if isinstance(theirs, str) else theirs)


@pytest.mark.parametrize(
    ("typed", "given"),
    [
        ("freeze=[0.10, a, '1,1.10']", "freeze=[\"0.10\", a, '1,1.10']"),
        ("logger.tags=[1.10],[2]", 'logger.tags=["1.10"],[2]'),
        ("name=choice(1.10,int(2.50),1.20)", 'name=choice("1.10",int(2.50),"1.20")'),
        ("launcher={timeout:1.50,hosts:[1.10],mem:1e3}", 'launcher={timeout:1.50,hosts:["1.10"],mem:"1e3"}'),
        ("name=range(1.0,2.00,0.50)", None),
        ("name=${oc.env:A,1.10}", None),
        ("data.collate_fn={_target_:a.B,rate:0.10}", None),
        ("data.collate_fn.rate=0.10", None),
        ("model.lr=1e-3", None),
        ("run_dir=null", None),
    ],
)
def test_only_texts_are_quoted(typed, given):
    assert verbatim.quote(typed) == (given or typed)


@pytest.mark.parametrize("folder", ["1.10", "null", "a\\", "a\\'b", "a%u"])
def test_the_command_to_continue_names_the_same_folder(folder):
    assert read(verbatim.quote(f"run_dir={quoted(folder)}")) == folder
