import pytest
from helpers import QUICK, load, plan_run

import asyncrl
from asyncrl.core.errors import SettingsError


class SeesSettings(asyncrl.Extension):
    def loss(self, batch):
        ones = batch["valid"].float()
        return {"batch_size": ones * ones.numel(), "gamma": ones * self.config.gamma}


@pytest.mark.parametrize("algo", ["appo", "impala"])
def test_settings_change_at_their_steps_and_a_resume_goes_on_from_there(algo):
    asyncrl.register_extension("sees", SeesSettings)
    schedule = '[[500, {"batch_size": 64, "gamma": 0.5}], ["1.5K", {"batch_size": 128, "learning_rate": 1e-5}]]'
    first = {"batch_size": 32, "gamma": 0.9, "learning_rate": 1e-3, "lr_schedule": "constant", "rollout": 8}
    settings = QUICK | first | {"algo": algo, "env": "toy_discrete", "extensions": "sees", "schedule": schedule}
    for steps, expected in ((300, (32, 0.9, 1e-3)), (1200, (64, 0.5, 1e-3)), (2500, (128, 0.5, 1e-5))):
        run = asyncrl.run(**settings, experiment="staged", train_for_steps=steps)
        seen = [run.summary[name] for name in ("sees/batch_size", "sees/gamma", "learning_rate")]
        assert seen == pytest.approx(expected)
        settings = {}
    assert load(run.run_dir)["config"]["batch_size"] == 32


def test_a_captured_update_follows_the_schedule():
    settings = QUICK | {"env": "toy_discrete", "rollout": 8, "batch_size": 32, "train_for_steps": 1500, "seed": 0}
    schedule = [[500, {"batch_size": 64, "exploration_loss_coeff": 100}]]
    free, held = (asyncrl.run(**settings, learning_rate=0.01, schedule=x).summary for x in ([], schedule))
    assert held["update_mode"] == "graph"
    assert held["entropy"] > 2 * free["entropy"]
    assert held["updates"] == pytest.approx(2 / 3 * free["updates"], rel=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": "soon"}, "pairs in rising order"),
        ({"schedule": {"gamma": 0.9}}, "pairs in rising order"),
        ({"schedule": [[5, {}], [5, {}]]}, "pairs in rising order"),
        ({"schedule": [[0, {"gamma": 0.9}]]}, "must be above 0"),
        ({"schedule": [[5, {"gama": 0.9}]]}, "not gama.*gamma"),
        ({"schedule": [[5, {"gamma": 2}]]}, "gamma=2: must be at most 1"),
        ({"schedule": [[5, {"gamma": "auto"}]]}, "needs a number"),
        ({"schedule": [[5, {"batch_size": 100}]]}, "multiple of --rollout"),
        ({"schedule": [[5, {"reward_info_coeff": 0}]]}, "Add --reward_info"),
        ({"schedule": [[5, {"gamma": 0.9}]], "algo": "dqn"}, "no use for --schedule"),
        ({"schedule": [[5, {"learning_rate": 0}]], "lr_schedule": [[0, 1]]}, "--lr_schedule would both"),
        ({"schedule": [[5, {"learning_rate": 0}]], "with_pbt": True}, "--with_pbt would both"),
    ],
    ids=str,
)
def test_a_bad_schedule_is_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        plan_run(env="toy_discrete", **settings)


def changed(config):
    return {name for _, changes in config.schedule for name in changes}


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        ({"gamma": 0.9, "batch_size": 256}, {"gamma", "batch_size"}),
        ({"lr_schedule": "kl_adaptive_epoch"}, {"learning_rate"}),
        ({"with_pbt": True, "num_policies": 2}, {"learning_rate", "exploration_loss_coeff"}),
    ],
)
def test_a_default_schedule_leaves_out_what_is_set_in_another_way(settings, left_out):
    usual, other = (plan_run(env="doom_battle", num_envs=2, **x).config for x in ({}, settings))
    assert left_out <= changed(usual) and changed(other) == changed(usual) - left_out


def test_with_a_larger_batch_a_default_schedule_comes_later_and_never_shrinks_it():
    usual, wide = (plan_run(env="doom_battle", num_envs=32 * n, num_workers=4 * n).config for n in (1, 2))
    assert wide.batch_size == 2 * usual.batch_size
    assert [step for step, _ in wide.schedule] == [2 * step for step, _ in usual.schedule]
    assert all(changes.get("batch_size", 512) >= 512 for _, changes in wide.schedule)
