"""Names of sweep jobs, and folders across restarts."""

import re

from hypothesis import given
from hypothesis import strategies as st

from trainer_app.runs import naming


def test_a_job_is_named_after_its_values():
    assert naming.job_name({"model.lr": "0.001", "seed": "1"}) == "model.lr-0.001_seed-1"


@given(st.text(), st.text(), st.sampled_from(["", "x" * 300]))
def test_other_values_give_other_names_that_need_no_quoting(one, other, start):
    names = [naming.job_name({"key": start + value}) for value in (one, other)]
    assert (names[0] == names[1]) == (one == other)
    assert re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,140}", names[0])


def test_only_a_restart_of_the_same_job_and_command_gets_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(command, job, restarts):
        return naming.new_folder("run", [command], {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts})[0]

    first = folder("a", "7", "0")
    assert folder("a", "7", "1") == first
    assert len({first, folder("b", "7", "1"), folder("a", "8", "1"), folder("a", "7", "0")}) == 4
