import numpy as np
import pytest
import torch
from helpers import QUICK, load, plan_run
from test_extensions import LEARNERS, Hidden

import asyncrl
from asyncrl.core.errors import SettingsError


class Labelled(Hidden):
    """One label has large units and an offset, one is constant, and one is noise."""

    def observe(self):
        obs, _ = super().observe()
        return obs, {"far": 5000 + 1000 * obs[0], "others": np.array([[3.0, self.np_random.normal()]])}


@pytest.mark.parametrize("algo", LEARNERS)
def test_the_error_is_the_share_of_the_variance_that_cannot_be_predicted(algo):
    settings = QUICK | LEARNERS[algo] | {"algo": algo, "env": Labelled, "predict_info": "far others"}
    summary = asyncrl.run(**settings, learning_rate=3e-3, train_for_steps=4000).summary
    assert summary["predict_info/error"] == pytest.approx(1 / 3, abs=0.15)  # it starts at 2 / 3
    assert summary["predict_info/loss"] == pytest.approx(2 * summary["predict_info/error"])
    assert summary["update_mode"] == "graph"


def test_it_trains_the_encoder_and_its_statistics_are_saved():
    settings = QUICK | {"env": Labelled, "exploration_loss_coeff": 0, "use_kl_loss": False, "train_for_steps": 200}
    off, on = (load(asyncrl.run(**settings, predict_info="far", predict_info_coeff=x).run_dir) for x in (0, 1))
    assert not torch.allclose(*(run["model"]["towers.0.encoder.vector.0.weight"] for run in (off, on)))
    assert on["learner"]["extensions"]["predict_info"]["standardize.mean"].item() == pytest.approx(5000, abs=200)


def test_a_missing_entry_and_an_encoder_without_layers_are_refused():
    with pytest.raises(SettingsError, match=r"--predict_info asks for info\['othrs'\].*others"):
        plan_run(env=Labelled, predict_info="othrs")
    with pytest.raises(SettingsError, match="no use for --predict_info: the encoder has no layers"):
        plan_run(env=Labelled, predict_info="far", encoder_mlp_layers=[])
