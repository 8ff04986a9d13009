"""These fail when the private parts of submitit that compat/submitit.py uses move or change."""

import submitit

from trainer_app.compat import submitit as compat


def test_node_lists_are_expanded():
    assert compat.expand_hosts("gpu[08-10,12],cpu7") == ["gpu08", "gpu09", "gpu10", "gpu12", "cpu7"]


def test_the_script_is_the_one_that_the_executor_would_submit(tmp_path, monkeypatch):
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda cls: 2))  # as if Slurm were installed
    folder = str(tmp_path / "%j")
    parameters = {"nodes": 2, "time": 5, "partition": "long"}
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(**parameters)
    submitted = executor._make_submission_file_text(executor._submitit_command_str, "uid")
    assert compat.sbatch_script(folder, parameters) == submitted
