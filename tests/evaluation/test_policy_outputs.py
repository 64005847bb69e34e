"""A trained policy's probabilities, Q values and module, and a run that a Sampler saves."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, in_process

import asyncrl

CUES = np.eye(6, dtype=np.float32)
MASK = np.array([1, 1, 1, 0, 1], bool)


def trained(env="toy_multi_head", **settings):
    run = asyncrl.run(**QUICK, **settings, env=env, action_init_gain=2, update_mode="eager", train_for_steps=64)
    return asyncrl.load_policy(run.run_dir, seed=0)


@pytest.mark.parametrize("settings", [{}, {"algo": "pqn", "eval_epsilon": 0.3}], ids=str)
def test_the_probabilities_are_how_often_each_choice_is_sampled(settings):
    policy = trained(**settings)
    actions, _ = policy.act_batch(CUES[[2] * 20_000], action_masks=np.tile(MASK, (20_000, 1)))
    frequencies = np.concatenate([np.bincount(actions[:, head], minlength=n) for head, n in enumerate((2, 3))]) / 20_000
    probabilities = policy.action_probabilities(CUES[2], action_mask=MASK)
    np.testing.assert_allclose(probabilities, frequencies, atol=0.015)
    assert probabilities[3] == 0
    singly = [policy.action_probabilities(cue) for cue in CUES]
    np.testing.assert_allclose(policy.action_probabilities_batch(CUES), singly, atol=1e-6)


def test_q_values_agree_with_the_greedy_action_and_the_value():
    policy = trained(algo="pqn", use_rnn=True, use_prev_action_reward=True)
    _, state = policy.act(CUES[0])
    values = policy.q_values(CUES[1], state, 0.25, MASK)
    assert np.isneginf(values).tolist() == [False, True, False] * 2
    assert values.max() == pytest.approx(policy.value(CUES[1], state, 0.25, MASK))
    assert divmod(values.argmax(), 3) == tuple(policy.act(CUES[1], state, True, 0.25, MASK)[0])
    np.testing.assert_allclose(policy.q_values_batch(CUES), [policy.q_values(cue) for cue in CUES], atol=1e-5)


def test_the_module_computes_what_the_policy_does_and_is_differentiable():
    policy = trained(use_rnn=True, use_prev_action_reward=True, reward_scale=0.5)
    starts, rewards = torch.arange(6) < 2, torch.rand(6)
    actions, state = policy.act_batch(CUES)
    obs = torch.tensor(CUES[::-1].copy(), requires_grad=True)
    step = {"episode_starts": starts, "rewards": rewards}
    outputs = policy.module(obs, policy.module(CUES)["state"], prev_actions=torch.tensor(actions).float(), **step)
    expected = policy.action_probabilities_batch(obs, state, **step)
    np.testing.assert_allclose(outputs["probabilities"].detach(), expected, atol=1e-6)
    assert torch.autograd.grad(outputs["value"].sum(), obs)[0].any()
    with pytest.raises(ValueError, match="a batch needs a first axis"):
        policy.module(CUES[0])


def test_outputs_that_a_policy_lacks_are_refused():
    policy = trained("toy_continuous")
    with pytest.raises(ValueError, match="Box actions have no probabilities"):
        policy.action_probabilities([1.0])
    with pytest.raises(ValueError, match=r"appo has no q_values\. policy\.module gives mean, stddev, value"):
        policy.q_values([1.0])


def test_a_sampler_saves_a_run_that_can_be_evaluated_exported_and_started_from():
    async def sample():
        async with asyncrl.Sampler(**QUICK, env="toy_discrete", train_for_steps=64) as sampler:
            async for _ in sampler:
                sampler.save("saved")
        return sampler

    sampler = asyncio.run(sample())
    sampler.model.action_head.bias.data[2] = 50
    assert sampler.save("saved") == Path("saved").absolute()
    assert asyncrl.evaluate_run("saved", episodes=4)["episodes"] == 4
    assert in_process("export", "saved") == 0
    later = asyncrl.run(**QUICK, env="toy_discrete", init_from="saved", update_mode="eager", train_for_steps=32)
    for run in ("saved", later.run_dir):
        assert asyncrl.load_policy(run).action_probabilities(CUES[0, :4])[2] > 0.99
    with pytest.raises(asyncrl.SettingsError, match="already holds other files"):
        sampler.save(later.run_dir)
    with pytest.raises(asyncrl.SettingsError, match=r"A Sampler saved this run.*--init_from"):
        asyncrl.run(train_dir=".", experiment="saved", train_for_steps=1000)
