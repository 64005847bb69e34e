"""`critic_obs_keys`."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import QUICK, in_process, plan_run
from tensor_envs import Privileged

import asyncrl
from asyncrl.core.spaces import Spaces


class Windfall(gymnasium.Env):
    """Name the cue. The reward also has a large windfall, which only `secret` tells."""

    observation_space = Dict(cue=Discrete(2), secret=Box(-1, 1, (1,)))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {"cue": self.np_random.integers(2), "secret": self.np_random.uniform(-1, 1, 1).astype(np.float32)}
        return self.obs, {}

    def step(self, action):
        return self.obs, (action == self.obs["cue"]) + 5 * float(self.obs["secret"][0]), True, False, {}


def test_a_privileged_critic_explains_more_variance_and_the_policy_acts_without_its_keys():
    settings = QUICK | {"env": Windfall, "algo": "ppo", "num_envs": 16, "batch_size": 128, "train_for_steps": 3000}
    plain = asyncrl.run(**settings, obs_keys=["cue"])
    privileged = asyncrl.run(**settings, obs_keys=["cue"], critic_obs_keys=["secret"])
    assert plain.summary["explained_variance"] < 0.2 and privileged.summary["explained_variance"] > 0.8
    assert asyncrl.evaluate_run(privileged.run_dir, env=Windfall, episodes=4)["episodes"] == 4

    policy = asyncrl.load_policy(privileged.run_dir)
    assert policy.act_batch({"cue": np.arange(2)}, deterministic=True)[0].tolist() == [0, 1]
    assert policy.act({"cue": 1}, deterministic=True)[0] == 1
    low, high = ({"cue": 1, "secret": np.float32([x])} for x in (-0.8, 0.8))
    assert policy.value(high) - policy.value(low) > 4
    for obs in (low, high):
        np.testing.assert_array_equal(policy.action_probabilities(obs), policy.action_probabilities({"cue": 1}))
    with pytest.raises(ValueError, match=r"obs\['secret'\] is missing.*critic needs it"):
        policy.value({"cue": 1})


@pytest.mark.parametrize("use_rnn", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_exported_policy_has_no_privileged_input(use_rnn):
    settings = {"critic_obs_keys": ["secret"], "use_rnn": use_rnn, "action_init_gain": 1, "intrinsic_reward": "rnd"}
    run = asyncrl.run(**QUICK, **settings, env=Windfall, update_mode="eager", train_for_steps=64).run_dir
    assert in_process("export", run, "--out", "policy.onnx") == 0
    session, policy, state = onnxruntime.InferenceSession("policy.onnx"), asyncrl.load_policy(run), None
    assert [x.name for x in session.get_inputs()] == ["obs.cue", *["state"] * use_rnn]
    carried = [np.zeros((8, 64), np.float32)] * use_rnn
    for cues in np.random.default_rng(0).integers(2, size=(4, 8)):
        actions, *carried = session.run(None, dict(zip(("obs.cue", "state"), (cues, *carried), strict=False)))
        expected, state = policy.act_batch({"cue": cues}, state, deterministic=True)
        np.testing.assert_array_equal(actions, expected)
        for x in carried:
            np.testing.assert_allclose(x, state.core[:, :64], atol=1e-5)


def test_a_tensor_envs_privileged_group_can_be_named():
    settings = {"env": Privileged, "critic_obs_keys": ["critic"], "rollout": 8, "learner_threads": 1}
    run = asyncrl.run(**settings, update_mode="eager", train_for_steps=200).run_dir
    inputs = asyncrl.load_policy(run).module.model.inputs
    assert [x.path for x in (*inputs.actor_leaves, *inputs.critic_only_leaves)] == [("policy",), ("critic",)]
    assert asyncrl.evaluate_run(run, env=Privileged, episodes=4)["episodes"] == 4


def test_a_nested_key_hides_only_its_leaf():
    spaces = Spaces(Dict(a=Dict(b=Discrete(2), c=Discrete(2)), d=Dict(e=Discrete(2))), Discrete(2))
    assert [leaf.path for leaf in spaces.for_actor(("a.b", "d.e")).obs_leaves] == [("a", "c")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_obs_keys": ["secrt"]}, "--critic_obs_keys: obs has no 'secrt'.*secret"),
        ({"critic_obs_keys": ["cue", "secret"]}, "leaves the actor nothing"),
        ({"env": "toy_discrete"}, "--critic_obs_keys names entries of a Dict"),
        ({"algo": "dqn"}, "no use for --critic_obs_keys"),
        ({"actor_critic_share_weights": True}, "a network of its own"),
    ],
    ids=str,
)
def test_wrong_keys_are_refused(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        plan_run(**{"env": Windfall, "critic_obs_keys": ["secret"]} | settings)
