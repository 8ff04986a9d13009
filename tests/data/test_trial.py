import os

from trainer_app.data import trial


def test_a_trial_leaves_objects_and_open_files_as_they_were(tmp_path):
    (tmp_path / "lines").write_text("first\nsecond\n")
    seen = []
    with open(tmp_path / "lines") as file:

        def read():
            seen.append(file.readline())
            return seen

        assert trial.in_child(read) == ["first\n"]
        assert (seen, file.readline()) == ([], "first\n")


def test_a_trial_that_fails_or_dies_gives_none():
    assert trial.in_child(lambda: 1 / 0) is None
    assert trial.in_child(lambda: os._exit(3)) is None
