"""Which checkpoint a start goes on from, and what it sets aside, decided on files alone."""

import os
import pickle
import shutil
import zipfile
from functools import partial

import pytest

from trainer_app.config.parse import parse
from trainer_app.errors import Refused
from trainer_app.runs import checkpoints, start
from trainer_app.runs.checkpoints import BEST, LAST, numbered_name
from trainer_app.runs.folder import RunFolder

WEIGHTS = b"the weights"


def write_checkpoint(step, file):
    """Writes the layout of torch.save: a zip with a pickle and a record for each tensor."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"epoch": 0, "global_step": step}, protocol=2))
        archive.writestr("archive/data/0", WEIGHTS)


def save(folder, *steps, best=None, keep=9):
    for step in steps:
        checkpoints.commit(folder, step, partial(write_checkpoint, step), best=step == best, keep=keep)


def flip_bits(path):
    """Damages the weights in place, and so under every name of the file. Its step stays readable."""
    path.write_bytes(path.read_bytes().replace(WEIGHTS, WEIGHTS.upper()))


def replace(path, content):
    """Gives one name other content, and leaves the file's other names alone."""
    path.unlink()
    path.write_bytes(content)


def steps_in(folder):
    return {path.name: checkpoints.step_of(path) for path in folder.glob("*.ckpt")}


def numbered(*steps):
    return {numbered_name(step): step for step in steps}


def config_with(ckpt_path=None):
    return parse({"model": {"_target_": "x"}, "ckpt_path": ckpt_path and str(ckpt_path)})


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return RunFolder(tmp_path / "run")


@pytest.fixture
def folder(run):
    """The run's checkpoints/, with steps 1 to 3, of which 2 is the best."""
    save(run.checkpoints, 1, 2, 3, best=2)
    return run.checkpoints


class TestCandidates:
    def test_newest_first_and_last_before_its_equals(self, folder):
        (folder / "step-mine.ckpt").touch()
        (folder / ".step-00000004.ckpt.partial").touch()
        names = [path.name for path in checkpoints.candidates(folder)]
        assert names == [LAST, numbered_name(3), numbered_name(2), BEST, numbered_name(1)]

    def test_an_unreadable_last_comes_first_and_an_unreadable_best_last(self, folder):
        replace(folder / LAST, b"")
        replace(folder / BEST, b"")
        names = [path.name for path in checkpoints.candidates(folder)]
        assert names == [LAST, *numbered(3, 2, 1), BEST]


class TestNewestWhole:
    def test_none_without_checkpoints(self, tmp_path):
        assert checkpoints.newest_whole(tmp_path, pytest.fail) is None
        assert checkpoints.newest_whole(tmp_path / "absent", pytest.fail) is None

    def test_last_or_its_numbered_twin_without_a_warning(self, folder):
        assert checkpoints.newest_whole(folder, pytest.fail) == folder / LAST
        (folder / LAST).unlink()
        assert checkpoints.newest_whole(folder, pytest.fail) == folder / numbered_name(3)

    def test_falls_back_past_a_flipped_bit(self, folder):
        flip_bits(folder / LAST)
        warnings = []
        assert checkpoints.newest_whole(folder, warnings.append) == folder / numbered_name(2)
        assert warnings == [
            f"last.ckpt and step-00000003.ckpt in {folder}: damaged. Falling back to step-00000002.ckpt."
        ]

    def test_a_stale_last_gives_way(self, folder):
        replace(folder / LAST, (folder / numbered_name(1)).read_bytes())
        warnings = []
        assert checkpoints.newest_whole(folder, warnings.append) == folder / numbered_name(3)
        assert warnings == [f"last.ckpt in {folder} is older than step-00000003.ckpt, which is used instead."]

    def test_best_is_the_last_resort_and_then_the_folder_is_refused(self, tmp_path):
        save(tmp_path, 1, 2, best=1, keep=1)
        flip_bits(tmp_path / LAST)
        assert checkpoints.newest_whole(tmp_path, lambda _: None) == tmp_path / BEST
        flip_bits(tmp_path / BEST)
        with pytest.raises(Refused, match=r"is damaged \(last.ckpt, step-00000002.ckpt, best.ckpt\)"):
            checkpoints.newest_whole(tmp_path, pytest.fail)


class TestGoOnFrom:
    def test_the_newest_changes_nothing(self, folder):
        before = steps_in(folder)
        assert checkpoints.resume_from(folder / LAST, 3, best_step=2) is None
        assert steps_in(folder) == before
        assert not list(folder.glob("set-aside-*"))

    @pytest.mark.parametrize(
        ("name", "step", "best_step", "kept", "set_aside"),
        [
            (numbered_name(2), 2, 2, numbered(1, 2) | {BEST: 2}, numbered(3)),
            (BEST, 2, 2, numbered(1, 2) | {BEST: 2}, numbered(3)),
            (BEST, 2, None, numbered(1, 2), numbered(3) | {BEST: 2}),
            (numbered_name(1), 1, 1, numbered(1) | {BEST: 1}, numbered(2, 3) | {BEST: 2}),
            (numbered_name(1), 1, None, numbered(1), numbered(2, 3) | {BEST: 2}),
        ],
    )
    @pytest.mark.parametrize("hard_links", [True, False])
    def test_a_rewind(self, folder, monkeypatch, hard_links, name, step, best_step, kept, set_aside):
        if not hard_links:
            monkeypatch.setattr(os, "link", lambda *_: os.stat("/no/such/file"))
        subfolder = checkpoints.resume_from(folder / name, step, best_step)
        assert steps_in(folder) == kept | {LAST: step}
        assert steps_in(subfolder) == set_aside | {LAST: 3}

    def test_a_best_whose_numbered_name_was_pruned_gets_it_back(self, tmp_path):
        save(tmp_path, 1, 2, best=1, keep=1)
        checkpoints.resume_from(tmp_path / BEST, 1, best_step=1)
        assert steps_in(tmp_path) == numbered(1) | {LAST: 1, BEST: 1}

    def test_an_earlier_best_that_was_pruned_is_not_made_up(self, tmp_path):
        save(tmp_path, 1, 2, 3, best=3, keep=2)
        checkpoints.resume_from(tmp_path / numbered_name(2), 2, best_step=1)
        assert steps_in(tmp_path) == numbered(2) | {LAST: 2}

    def test_each_rewind_gets_a_folder_and_later_saves_leave_it_alone(self, folder):
        first = checkpoints.resume_from(folder / numbered_name(2), 2, best_step=2)
        save(folder, 3, 4, keep=2)
        second = checkpoints.resume_from(folder / numbered_name(3), 3, best_step=2)
        assert (first.name, steps_in(first)) == ("set-aside-1", numbered(3) | {LAST: 3})
        assert (second.name, steps_in(second)) == ("set-aside-2", numbered(4) | {LAST: 4})


class TestCkptPath:
    @pytest.mark.parametrize(
        ("typed", "at_last_start", "is_new", "is_rewind", "goes_back"),
        [
            (None, None, False, False, False),
            (None, "run/checkpoints/best.ckpt", False, False, False),
            ("run/checkpoints/best.ckpt", None, True, True, True),
            ("run/checkpoints/best.ckpt", "run/checkpoints/best.ckpt", False, False, False),
            ("run/checkpoints/step-00000001.ckpt", "run/checkpoints/best.ckpt", True, True, True),
            ("link/checkpoints/best.ckpt", None, True, True, True),
            ("~/run/checkpoints/best.ckpt", None, True, True, True),
            ("run/checkpoints/set-aside-1/last.ckpt", None, True, False, True),
            ("other/checkpoints/last.ckpt", None, True, False, False),
        ],
    )
    def test_only_a_new_one_inside_the_run_goes_back(
        self, run, folder, tmp_path, monkeypatch, typed, at_last_start, is_new, is_rewind, goes_back
    ):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        (tmp_path / "link").symlink_to(run.path)
        (folder / "set-aside-1").mkdir()
        run.write_config({"ckpt_path": at_last_start})
        config = config_with(typed)
        assert start.names_new_checkpoint(config, run) is is_new
        assert start.is_rewind(config, run) is is_rewind
        assert start.goes_back(config, run) is goes_back

    def test_one_that_was_saved_masked_is_not_new(self, run, monkeypatch):
        monkeypatch.setenv("MY_TOKEN", "s3cret-value")
        config = config_with("/s3cret-value/last.ckpt")
        run.write_config(config.raw)
        assert not start.names_new_checkpoint(config, run)


class TestRewoundByTheFirstRelease:
    """That release had no `saved` mark, and left the abandoned checkpoints in place."""

    @pytest.fixture(autouse=True)
    def last_is_behind(self, folder):
        replace(folder / LAST, (folder / numbered_name(1)).read_bytes())

    def test_a_result_before_the_highest_step_shows_it(self, run):
        run.write("result", {"global_step": 1})
        warnings = []
        assert start.newest(run, warnings.append).name == LAST
        assert "seems to have been rewound" in warnings[0]

    def test_a_saved_ckpt_path_inside_the_run_shows_it(self, run, folder):
        run.write_config({"ckpt_path": str(folder / numbered_name(1))})
        assert start.newest(run, lambda _: None).name == LAST

    def test_without_a_sign_the_highest_step_counts(self, run):
        run.write("result", {"global_step": 3})
        assert start.newest(run, lambda _: None).name == numbered_name(3)

    def test_in_a_marked_folder_the_highest_step_counts(self, run):
        run.write("result", {"global_step": 1})
        run.mark(saved=True)
        assert start.newest(run, lambda _: None).name == numbered_name(3)

    def test_a_damaged_last_is_not_used(self, run, folder):
        run.write("result", {"global_step": 1})
        flip_bits(folder / LAST)
        assert start.newest(run, lambda _: None).name == numbered_name(3)


class TestMissingCheckpoints:
    @pytest.mark.parametrize(
        ("marks", "result", "starts", "checkpointing", "has_saved"),
        [
            ({}, {}, 0, True, False),
            ({"saved": True}, {}, 1, True, True),
            ({"saved": False}, {"status": "finished", "global_step": 5}, 2, True, False),
            ({}, {"status": "finished", "global_step": 5}, 1, True, True),
            ({}, {"status": "stopped", "global_step": 5}, 1, True, True),
            ({}, {"status": "stopped", "global_step": 0}, 1, True, False),
            ({}, {"status": "failed", "global_step": 5}, 1, True, False),
            ({}, {}, 2, True, True),
            ({}, {"status": "finished", "global_step": 5}, 2, False, False),
        ],
    )
    def test_refused_only_if_the_run_has_saved(self, run, marks, result, starts, checkpointing, has_saved):
        run.mark(**marks)
        run.write("result", result)
        run.write("plan", {"starts": [{"step": 0}] * starts})
        run.write_config({"trainer": {"enable_checkpointing": checkpointing}})
        refusal = ""
        try:
            start.check_checkpoints_exist(config_with(), run)
        except Refused as error:
            refusal = str(error)
        assert ("holds none now" in refusal) is has_saved

    def test_a_new_ckpt_path_stands_in_for_them_but_an_old_one_does_not(self, run):
        run.mark(saved=True)
        config = config_with("/copy/last.ckpt")
        start.check_checkpoints_exist(config, run)
        run.write_config(config.raw)
        with pytest.raises(Refused, match="holds none now"):
            start.check_checkpoints_exist(config, run)

    def test_a_dangling_link_is_refused_even_with_a_ckpt_path(self, run, tmp_path):
        run.checkpoints.symlink_to(tmp_path / "unmounted")
        with pytest.raises(Refused, match="is a link to .*unmounted, which does not exist"):
            start.check_checkpoints_exist(config_with("/copy/last.ckpt"), run)


class TestWhoSavedIt:
    def test_a_job_is_credited_only_with_what_it_saved_across_its_restarts(self, run, folder):
        start.record_job(run, "job", step=1)
        start.record_job(run, "job", step=3)
        assert [start.was_saved_by("job", folder / name, run) for name in numbered(1, 2, 3)] == [False, True, True]
        assert not start.was_saved_by("other", folder / LAST, run)
        start.record_job(run, "other", step=3)
        assert not start.was_saved_by("other", folder / LAST, run)
        assert not start.was_saved_by("job", folder / LAST, run)

    def test_the_identity_follows_the_schedulers_job_and_not_a_copy_of_the_folder(self, run, tmp_path):
        slurm = {"SLURM_JOB_ID": "7"}
        identity = start.job_identity(run, slurm, "first process")
        assert start.job_identity(run, slurm, "second process") == identity
        assert start.job_identity(run, {}, "first process") != start.job_identity(run, {}, "second process")
        copied = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
        assert start.job_identity(copied, slurm, "first process") != identity
