"""A kill at any moment of a save leaves the old checkpoint or the new one, in either format."""

import itertools
import os
import shutil
import zipfile
import zlib

import pytest

from trainer_app.runs import checkpoints, manifest
from trainer_app.runs.manifest import FileRecord, Manifest

CHANGES = ("link", "rename", "replace", "unlink", "mkdir", "rmdir")


class Killed(BaseException):
    pass


def save(folder, step, kind, best=True):
    if kind == "file":

        def write(file):
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("archive/data.pkl", b"Vglobal_step\nI%d\n." % step)

        checkpoints.commit(folder, step, write, best=best, keep=1)
        return
    checkpoints.remove_leftovers(folder)
    save_id = os.urandom(4).hex()
    staged = folder / f".{save_id}.partial"
    staged.mkdir()
    files = {}
    for role in manifest.shard_role(0), manifest.shard_role(1), manifest.TREE:
        content = f"{role} {save_id}".encode()
        files[role] = FileRecord(manifest.file_name(role, save_id), len(content), zlib.crc32(content))
        (staged / files[role].name).write_bytes(content)
    Manifest(step, files).write(staged)
    checkpoints.publish(staged, step, best=best, keep=1)


def is_killed(monkeypatch, after, work):
    """Runs `work` on a file system that takes only so many changes, as if its process died then."""
    changes = itertools.count()

    def counted(function):
        def call(*args, **kwargs):
            if next(changes) >= after:
                raise Killed
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            work()
        except Killed:
            return True
    return False


def no_link(*args):
    raise PermissionError


@pytest.mark.parametrize("has_links", [True, False], ids=["links", "copies"])
@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "the next"])
@pytest.mark.parametrize(("old", "new"), [("folder", "folder"), ("file", "folder"), ("folder", "file")])
def test_a_kill_at_any_moment_loses_nothing(tmp_path, monkeypatch, old, new, step, has_links):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # which a kill does not need, and is slow
    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    folder = tmp_path / "checkpoints"
    for changes in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        save(folder, 1, old)
        was_killed = is_killed(monkeypatch, changes, lambda: save(folder, step, new))

        found = checkpoints.candidates(folder)
        assert all(map(checkpoints.is_whole, found)), changes
        if old == new:
            assert {"last.ckpt", "best.ckpt"} <= {path.name for path in found}, changes
        start = checkpoints.newest_whole(folder, lambda notice: None)
        reached = checkpoints.step_of(start)
        assert was_killed or (reached, start.is_dir()) == (step, new == "folder")
        checkpoints.resume_from(start, reached, best_step=reached)
        assert checkpoints.step_of(folder / "best.ckpt") == checkpoints.step_of(folder / "last.ckpt") == reached

        save(folder, 3, "folder")
        assert not list(folder.glob(".*")), changes
        assert len(list((folder / "last.ckpt").iterdir())) == 4
        if not was_killed:
            break
    assert changes > 5


def test_a_last_that_lacks_a_shard_is_set_aside_and_made_again(tmp_path):
    save(tmp_path, 1, "folder", best=False)
    manifest.data_files(tmp_path / "last.ckpt")[0].unlink()
    start = checkpoints.newest_whole(tmp_path, lambda notice: None)
    assert start.name == "step-00000001.ckpt"
    assert [path.name for path in checkpoints.resume_from(start, 1, None).iterdir()] == ["last.ckpt"]
    assert checkpoints.is_whole(tmp_path / "last.ckpt")


def test_a_symbolic_link_is_replaced_and_what_it_led_to_is_left_alone(tmp_path):
    elsewhere, folder = tmp_path / "elsewhere", tmp_path / "checkpoints"
    elsewhere.mkdir()
    folder.mkdir()
    save(elsewhere, 1, "folder")
    for name in "last.ckpt", "step-00000001.ckpt":
        (folder / name).symlink_to(elsewhere / name)
    save(folder, 2, "folder")
    assert [checkpoints.step_of(path) for path in checkpoints.candidates(folder)] == [2, 2, 2]
    assert [checkpoints.step_of(path) for path in checkpoints.candidates(elsewhere)] == [1, 1, 1]
    assert all(map(checkpoints.is_whole, checkpoints.candidates(elsewhere)))


@pytest.mark.parametrize("name", ["best.ckpt", "step-00000001.ckpt"])
def test_a_resume_gives_back_a_shard_that_one_name_has_lost(tmp_path, name):
    save(tmp_path, 1, "folder")
    manifest.data_files(tmp_path / name)[0].unlink()
    assert checkpoints.resume_from(tmp_path / "last.ckpt", 1, best_step=1) is None
    assert checkpoints.is_whole(tmp_path / name)


def test_other_line_ends_and_a_byte_order_mark_are_no_damage(tmp_path):
    save(tmp_path, 1, "folder")
    file = tmp_path / "last.ckpt" / manifest.NAME
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert checkpoints.is_whole(file.parent)


@pytest.mark.parametrize("name", ["../outside", "/outside", "..", ""])
def test_a_manifest_cannot_lead_out_of_its_folder(tmp_path, name):
    Manifest(1, {manifest.TREE: FileRecord(name, 0, 0)}).write(tmp_path)
    assert "is not a file of its folder" in manifest.find_damage(tmp_path)


def test_keep_deletes_a_read_only_folder_as_it_does_a_read_only_file(tmp_path, monkeypatch):
    def unlink_as_a_user(path, *, dir_fd=None, unlink=os.unlink):  # Root ignores the mode.
        if dir_fd is not None and not os.fstat(dir_fd).st_mode & 0o200:
            raise PermissionError
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", unlink_as_a_user)
    save(tmp_path, 1, "folder", best=False)
    (tmp_path / "step-00000001.ckpt").chmod(0o555)
    save(tmp_path, 2, "folder", best=False)
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", "step-00000002.ckpt"]
