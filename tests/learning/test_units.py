"""Learning does not depend on the units of an env's observations, rewards or actions."""

import asyncio
import functools
import itertools

import numpy as np
import pytest
import torch
from edge_envs import Dial, PictureQuiz, Quiz
from helpers import load, make_config
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl.learners.communicator import Communicator
from asyncrl.models.normalizer import Normalizer
from asyncrl.models.pixel_range import PixelRange
from asyncrl.models.reward_scaler import RewardScaler

SERIAL = {"serial_mode": True, "seed": 0, "device": "cpu", "learner_threads": 1}
SMALL_STEPS = {"num_envs": 8, "rollout": 8, "train_for_steps": 2500}
SHORT = {
    **{algo: SMALL_STEPS | {"batch_size": 64} for algo in ("appo", "impala", "ppo", "pqn")},
    **dict.fromkeys(("a2c", "a3c"), SMALL_STEPS),
    **{algo: {"batch_size": 32, "train_for_steps": 1500} for algo in ("dqn", "iqn", "c51", "dpp")},
}
for name in ("apex", "rainbow", "r2d2"):  # their returns of several steps are noisy
    SHORT[name] = {"batch_size": 64, "train_for_steps": 4000, "gamma": 0.5}
SHORT["rainbow"]["train_for_steps"] = 8000  # its atoms are far apart for such small returns
TOTAL = Communicator().all_reduce


def share_right(env, algo, flags=None, **kwargs):
    """Of the greedy policy's answers to 40 questions."""
    run_dir = asyncrl.run(**SERIAL | SHORT[algo] | (flags or {}), algo=algo, env=env, env_kwargs=kwargs).run_dir
    policy, quiz, shares = asyncrl.load_policy(run_dir), env(**kwargs), []
    for seed in range(40 // quiz.length):
        (obs, _), state, reward = quiz.reset(seed=seed), None, 0.0
        for _ in range(quiz.length):
            action, state = policy.act(obs, state, deterministic=True, reward=reward)
            obs, reward, _, _, info = quiz.step(action)
        shares.append(info["right"])
    return np.mean(shares)


@functools.cache
def share_right_in_plain_units(algo, length, truncates):
    return share_right(Quiz, algo, length=length, truncates=truncates)


def check_rescaled(algo, size, prize, offset, wage, episodes):
    length, truncates = episodes
    wage = wage if length == 1 or truncates else 0  # where ending is a choice of the env's, a wage changes the task
    units = {"size": size, "prize": prize, "offset": offset * size, "wage": wage * prize}
    plain = share_right_in_plain_units(algo, length, truncates)
    assert plain > 0.9
    assert share_right(Quiz, algo, **units, length=length, truncates=truncates) == pytest.approx(plain, abs=0.1)


POWERS = st.integers(-8, 8).map(lambda power: 10.0**power)
OFFSETS = st.sampled_from([1e8, -1e4, 3, 0])
RESCALINGS = given(POWERS, POWERS, OFFSETS, OFFSETS, st.sampled_from([(4, True), (4, False), (1, False)]))


@pytest.mark.parametrize("algo", ["appo", "dqn"])
@settings(max_examples=4)
@RESCALINGS
def test_rescaling_an_env_leaves_the_share_of_right_answers(algo, size, prize, offset, wage, episodes):
    check_rescaled(algo, size, prize, offset, wage, episodes)


@pytest.mark.full
@pytest.mark.parametrize("algo", sorted(SHORT.keys() - {"appo", "dqn"}))
@pytest.mark.parametrize(
    "units", [(1e-8, 1e8, 0, 0, (4, False)), (1e8, 1e-8, 1e8, 1e8, (1, False)), (1, 1e-4, -1e4, -1e4, (4, True))]
)
def test_rescaling_leaves_it_for_every_kind_of_learner(algo, units):
    check_rescaled(algo, *units)


@pytest.mark.parametrize(
    ("algo", "kwargs"),
    [
        ("appo", {"lit": 1, "high": 1}),
        ("dqn", {"dark": 200, "lit": 202}),
        pytest.param("appo", {"lit": 1}, marks=pytest.mark.full),
        pytest.param("appo", {"lit": 1e-6, "dtype": "float32"}, marks=pytest.mark.full),
        pytest.param("ppo", {"lit": 60_000, "high": 65_535, "dtype": "uint16"}, marks=pytest.mark.full),
        pytest.param("rainbow", {"prize": 20, "wage": 20}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_pixels_of_any_range_are_learnt_from(algo, kwargs):
    flags = {"replay_capacity": 5000, "train_for_steps": 4000} if algo in ("dqn", "rainbow") else {}
    assert share_right(PictureQuiz, algo, flags, **kwargs) == 1


def test_returns_beyond_the_default_support_are_learnt_and_valued():
    run_dir = asyncrl.run(
        **SERIAL, **SHORT["c51"] | {"train_for_steps": 3000}, algo="c51", env=lambda: Quiz(prize=500, wage=500)
    ).run_dir
    policy = asyncrl.load_policy(run_dir)
    assert [policy.act(obs, deterministic=True)[0] for obs in np.eye(4)] == [0, 1, 2, 3]
    assert [policy.value(obs) for obs in np.eye(4)] == pytest.approx([1000] * 4, rel=0.2)


@pytest.mark.parametrize(("low", "high", "target"), [("-inf", -5, -6.7), (1000, "inf", 1000.4)])
def test_an_action_with_one_bound_is_learnt(low, high, target):
    flags = SHORT["appo"] | {"train_for_steps": 4000}
    run_dir = asyncrl.run(**SERIAL, **flags, env=lambda: Dial(low, high, target)).run_dir
    assert asyncrl.load_policy(run_dir).act(np.eye(4)[0], deterministic=True)[0] == pytest.approx(target, abs=0.15)


def test_units_that_the_user_states_are_kept():
    assert make_config(algo="rainbow").normalize_rewards and make_config("pixels").stretch_pixels
    assert make_config("atari", algo="rainbow", atari_clip_rewards=False).normalize_rewards
    for stated in ({"v_max": 50}, {"reward_scale": 0.1}, {"preset": "reference"}):
        assert not make_config(algo="rainbow", **stated).normalize_rewards
    assert not make_config("atari", algo="rainbow").normalize_rewards
    assert not make_config("pixels", pixel_scale=1).stretch_pixels


@pytest.mark.parametrize(("size", "offset"), [(1e-8, 0), (1e8, 0), (1, 1e8), (1e-8, 1)])
def test_a_normaliser_gives_the_same_in_any_units(size, offset):
    x, valid = torch.randn(6, 5, 3, dtype=torch.float64), torch.rand(6, 5) < 0.8
    x[..., 2] = 0.1
    normalizer = Normalizer((3,))
    for rows in (slice(2), slice(2, 6)):
        normalizer.update(offset + size * x[rows], valid[rows], TOTAL)
    expected = (x - x[valid].mean(0)) / x[valid].std(0, correction=0)
    expected[..., 2] = 0  # it never varied
    torch.testing.assert_close(normalizer(offset + size * x), expected.float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [([0, 1], [0, 255, 255]), ([200, 210], [0, 0, 250]), ([0, 127], [0, 2, 254]), ([9, 137], [0, 1, 255])],
)
def test_only_a_narrow_range_of_pixels_is_stretched(seen, expected):
    stretch = PixelRange(0, 255)
    pixels = torch.tensor([[seen, [0, 255]]], dtype=torch.uint8)
    stretch.update(pixels, torch.tensor([[True, False]]), TOTAL)
    assert stretch(torch.tensor([0, 1, 255], dtype=torch.uint8)).tolist() == expected


@given(
    st.lists(st.tuples(st.floats(-50, 50).map(lambda x: round(x, 2)), st.booleans()), min_size=1, max_size=3), POWERS
)
def test_every_return_of_the_rewards_seen_is_inside_the_support(steps, size):
    gamma, support = 0.9, 4.0
    rewards = size * torch.tensor([[reward for reward, _ in steps]], dtype=torch.float64)
    terminated = torch.tensor([[ends for _, ends in steps]])
    units, discounts = RewardScaler(True, gamma, support), gamma * (~terminated[0]).double()
    units.update(rewards, terminated, torch.ones_like(terminated), TOTAL)
    scaled = units(rewards[0], discounts).double()
    for path in itertools.product(range(len(steps)), repeat=3):
        # The last step repeats for ever, unless it terminates.
        real, value = (x[path[-1]] / (1 - discounts[path[-1]]) for x in (rewards[0], scaled))
        for step in path[1::-1]:
            real, value = rewards[0, step] + discounts[step] * real, scaled[step] + discounts[step] * value
        assert abs(value) <= support * 1.0001
        assert units.denormalize(value) == pytest.approx(real.item(), abs=1e-3 * size)


@pytest.mark.parametrize(
    ("rewards", "scale"),
    [([-0.05] * 99 + [1], 1), ([-5e-6] * 99 + [1e-4], 1e-4), ([0, 0, 1e6], 1e6), ([1] * 99_999 + [1e6, -1], 46.9)],
    ids=["costs and a prize", "tiny", "sparse", "one freak"],
)
def test_the_scale_follows_the_prizes_and_not_small_costs_or_a_freak(rewards, scale):
    units, steps = RewardScaler(True, 0.99), torch.tensor([[*rewards, 0]], dtype=torch.float64)
    units.update(steps, torch.zeros_like(steps, dtype=torch.bool), torch.ones_like(steps, dtype=torch.bool), TOTAL)
    assert units.scale.item() == pytest.approx(scale, rel=0.06)


@pytest.mark.parametrize("algo", ["appo", "dqn"])
def test_weights_that_go_on_with_rewards_in_other_units_learn(algo):
    first = asyncrl.run(**SERIAL, **SHORT[algo], algo=algo, env=Quiz, env_kwargs={"prize": 1e6}).run_dir
    second = asyncrl.run(**SERIAL, **SHORT[algo], algo=algo, env=Quiz, env_kwargs={"prize": 1e-3}, init_from=first)
    assert asyncrl.load_policy(second.run_dir).value(np.eye(4)[0]) == pytest.approx(1e-3, rel=0.3)


def test_a_sampler_gives_float32_and_still_sees_through_an_offset():
    async def main():
        flags = SERIAL | SHORT["appo"] | {"action_init_gain": 1}
        async with asyncrl.Sampler(**flags, env=lambda: Quiz(offset=1e8)) as sampler:
            async for batch in sampler:
                return batch, sampler.evaluate(batch)

    batch, now = asyncio.run(main())
    assert not [name for name, x in (batch | now).items() if x.dtype == torch.float64]
    assert len(now["value"].detach().round(decimals=4).unique()) == 4


@pytest.mark.parametrize(
    ("env", "algo", "kwargs", "dtype"),
    [(Quiz, "dqn", {"offset": 1e8, "prize": 30}, np.float64), (PictureQuiz, "appo", {"lit": 3}, np.uint8)],
)
def test_an_exported_policy_has_the_same_units(env, algo, kwargs, dtype, tmp_path):
    import onnxruntime

    from asyncrl.evaluation.onnx_export import export

    flags = SHORT[algo] | {"train_for_steps": 400}
    run_dir = asyncrl.run(**SERIAL, **flags, algo=algo, env=env, env_kwargs=kwargs).run_dir
    export(load(run_dir), tmp_path / "policy.onnx")
    obs, policy = np.stack([env(**kwargs).show(question) for question in range(4)]), asyncrl.load_policy(run_dir)
    [values] = onnxruntime.InferenceSession("policy.onnx").run(["value"], {"obs": obs.astype(dtype)})
    assert len(set(values)) == 4
    assert values == pytest.approx([policy.value(x) for x in obs], rel=1e-3)
