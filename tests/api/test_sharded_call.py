"""trainer_app.run with trainer.strategy=fsdp."""

import pytest
import torch

import trainer_app
from tests.api.helpers import TOY, fresh, gap, in_own_process
from tests.oracle import Plain
from tests.project import toy

pytestmark = pytest.mark.slow


class GetsALayerLate(toy.Net):
    def setup(self, stage):
        self.late = torch.nn.Linear(3, 3)
        self.late.tied = self.late.weight


@in_own_process
def test_the_given_model_gets_ordinary_weights_and_the_checkpoint_is_usable():
    task = [*TOY, "trainer.strategy=fsdp", "trainer.devices=2", "run_dir=run"]
    model = fresh(GetsALayerLate)
    result = trainer_app.run(*task, model=model, data=toy.Points())
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
    assert gap(model, Plain()) < 1e-9
    assert model.late.tied is model.late.weight and model.late(torch.ones(3).double()).shape == (3,)

    again = fresh(GetsALayerLate)  # The run has finished, so this one's weights come from the checkpoint.
    trainer_app.run(*task, model=again, data=toy.Points())
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)

    untouched = fresh(GetsALayerLate)
    first_weight = untouched.net[1].weight.clone()
    trainer_app.run("command=export", f"ckpt_path={result.checkpoint}", model=untouched, data=toy.Points())
    torch.testing.assert_close(torch.load("run/export/model.ckpt")["state_dict"], model.state_dict(), rtol=0, atol=0)
    assert untouched.net[1].weight.equal(first_weight)
