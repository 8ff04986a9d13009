"""trainer.strategy=fsdp on each torch that the package allows. `.ci/versions` runs it on the lowest and the newest."""

import torch

from tests.oracle import Plain, arguments, layout


def test_fsdp_trains_and_resumes_or_the_old_torch_is_named(app):
    task = [*arguments(epochs=1), *layout("2"), "trainer.strategy=fsdp"]
    if torch.__version__ < "2.10":
        assert "2.10" in app.refused(*task)
        return
    app.train(*task, env={"TOY_FAULT": "SIGTERM:1:0"}, expect=143)
    run = app.train(*task)
    assert "continuing from step 2" in run.said
    assert Plain(epochs=1).gap(run) < 1e-9
