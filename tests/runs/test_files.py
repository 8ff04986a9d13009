import csv
import os
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import trainer_app
from trainer_app.runs import checkpoints, naming
from trainer_app.runs.folder import remove
from trainer_app.runs.metrics import MetricsFile


def rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_metrics_have_one_row_per_step_and_grow_columns(tmp_path):
    file = MetricsFile(path := tmp_path / "metrics.csv", None)
    file.add(1, {"a": 0.5})
    file.add(2, {"a": 0.25})
    file.add(2, {'b,"c"': 1.0, "=cmd()": 2.0})
    assert rows(path) == [["step", "a", 'b,"c"', "'=cmd()"], ["1", "0.5", "", ""], ["2", "0.25", "1.0", "2.0"]]


@pytest.mark.parametrize(
    "content",
    [
        b"step,a\n1,5\n2,6\n3,7\n4,",
        b"\xef\xbb\xbfstep,a\r\n1,5\r\n\r\n2,6\r\n3,7\r\n",
        b"a, step,\n5, 1,\n  \n6, 2,\n7, 3,\n",
    ],
)
def test_a_resume_drops_later_and_half_written_rows(tmp_path, content):
    (path := tmp_path / "metrics.csv").write_bytes(content)
    file = MetricsFile(path, through=2)
    file.add(2, {"b": 1.0})
    file.add(3, {"a": 8.0})
    assert rows(path) == [["step", "a", "b"], ["1", "5", ""], ["2", "6", "1.0"], ["3", "8.0", ""]]


def commit(folder, step, best=False):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("step", str(step))

    checkpoints.commit(folder, step, write, best=best, keep=2)


def step_of(path):
    with zipfile.ZipFile(path) as archive:
        return int(archive.read("step"))


@pytest.mark.parametrize("links", [True, False])
def test_last_best_and_the_newest_few(tmp_path, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", lambda *_: os.stat("/no/such/file"))
    for step in range(1, 5):
        commit(tmp_path, step, best=step == 1)
    steps = {path.name: step_of(path) for path in tmp_path.iterdir()}
    assert steps == {"best.ckpt": 1, "last.ckpt": 4, "step-00000003.ckpt": 3, "step-00000004.ckpt": 4}


@pytest.mark.parametrize("renames", range(3))
def test_a_crash_at_any_rename_leaves_a_whole_last_checkpoint(tmp_path, monkeypatch, renames):
    commit(tmp_path, 1)
    replace, left = type(tmp_path).replace, iter(range(renames))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(type(tmp_path), "replace", lambda *paths: (next(left), replace(*paths)))
        commit(tmp_path, 2, best=True)
    assert step_of(checkpoints.newest_whole(tmp_path, pytest.fail)) == (2 if renames == 2 else 1)
    commit(tmp_path, 2)
    assert not list(tmp_path.glob(".*"))


def test_names_need_no_quoting_and_stay_distinct():
    assert naming.job_name({"model.lr": "0.001", "seed": "1"}) == "model.lr-0.001_seed-1"
    names = [naming.safe(text) for text in ("a/b", "a b", "a=b", "../..", "é", "x" * 300, "x" * 301)]
    assert len(set(names)) == len(names)
    assert all(naming.safe(name[:100]) == name[:100] and len(name) < 140 for name in names)


@pytest.mark.parametrize("name", ["plan.json", "metrics.csv", "checkpoints/last.ckpt", "predictions/a.pt", "notes.txt"])
def test_a_folder_that_holds_anything_of_worth_is_never_removed(tmp_path, name):
    made = naming.make(folder := tmp_path / "outputs" / "run")
    for path in folder / ".lock", folder / "logs" / "rank-0.log", folder / name:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    remove(made)
    assert (folder / name).exists()
    (folder / name).unlink()
    remove(made)
    assert not list(tmp_path.iterdir())


def test_nothing_else_removes_a_folder():
    source = Path(trainer_app.__file__).parent
    files = [path for path in source.rglob("*.py") if "recipes" not in path.parts]  # those are a user's code
    removing = sorted(path.name for path in files if "rmtree" in path.read_text())
    # The first removes only the folder that it stages in, and the last only that of a sharded checkpoint.
    assert removing == ["exports.py", "folder.py", "links.py"]


@pytest.mark.parametrize("renames", range(5))
def test_a_rewind_that_is_cut_short_can_be_done_again_and_loses_nothing(tmp_path, monkeypatch, renames):
    for step in range(1, 5):
        checkpoints.commit(tmp_path, step, partial(torch.save, {"global_step": step}), best=step in (1, 3), keep=9)
    start, rename, left = tmp_path / "step-00000002.ckpt", Path.rename, iter(range(renames))
    with monkeypatch.context() as patch, suppress(StopIteration):
        patch.setattr(Path, "rename", lambda *paths: (next(left), rename(*paths)))
        checkpoints.resume_from(start, 2, best_step=1)
    checkpoints.resume_from(start, 2, best_step=1)
    steps = {path.name: checkpoints.step_of(path) for path in tmp_path.glob("*.ckpt")}
    assert steps == {"last.ckpt": 2, "best.ckpt": 1, "step-00000001.ckpt": 1, "step-00000002.ckpt": 2}
    assert sorted(map(checkpoints.step_of, tmp_path.glob("set-aside-*/*"))) == [3, 3, 4, 4]
