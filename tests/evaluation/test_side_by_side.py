"""Acting on a batch of envs, and playing an evaluation's episodes side by side."""

import dataclasses
import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from helpers import QUICK, load
from hypothesis import given
from hypothesis import strategies as st
from user_envs import Counter, Masked

import asyncrl
from asyncrl.config.command_settings import PlaySettings
from asyncrl.config.fields import build
from asyncrl.core.seeds import derive_seed
from asyncrl.core.spaces import Spaces
from asyncrl.envs.registry import find_env_spec
from asyncrl.evaluation.masks import read_masks
from asyncrl.evaluation.players import make_player
from asyncrl.evaluation.quota import Quota

MODES = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)


class Bimodal(Counter):
    """Lasts 1 step or 20, as its seed decides, and pays 1 a step."""

    def reset(self, *, seed=None, options=None):
        started = super().reset(seed=seed)
        self.length = 20 if self.np_random.random() < 0.5 else 1
        return started


class Drifting(gymnasium.Env):
    """Its reward is its action, so a score depends on everything that the policy remembers."""

    observation_space, action_space = Box(-9, 9, (2,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 9)
        return self.np_random.normal(size=2), {}

    def step(self, action):
        self.left -= 1
        return self.np_random.normal(size=2), 100 * action[0], self.left == 0, False, {"lost": self.left == 3}


def train(folder, **settings):
    return asyncrl.run(**QUICK | {"train_for_steps": 32, "train_dir": str(folder)} | settings).run_dir


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("counter"), env=Counter)


@pytest.fixture(scope="module")
def recurrent_run(tmp_path_factory):
    settings = {"use_rnn": True, "rnn_size": 8, "use_prev_action_reward": True}
    return train(tmp_path_factory.mktemp("recurrent"), env=Drifting, **settings)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, act_batch = [], asyncrl.Policy.act_batch

    def recording(self, observations, *arguments, **keywords):
        sizes.append(len(observations))
        return act_batch(self, observations, *arguments, **keywords)

    monkeypatch.setattr(asyncrl.Policy, "act_batch", recording)
    return sizes


def lengths(env, seeds):
    return [(env.reset(seed=seed), env.length)[1] for seed in seeds]


def fill(budget, lengths):
    """The episodes that playing one after another would count."""
    return lengths[: next(i for i, total in enumerate(itertools.accumulate(lengths), 1) if total >= budget)]


@pytest.mark.parametrize("num_envs", [None, 1, 7])
def test_the_episodes_that_count_are_those_that_one_env_would_play(run, num_envs, batch_sizes):
    expected = lengths(Bimodal(), [derive_seed(5, "playing episode", i) for i in range(40)])
    evaluate = partial(asyncrl.evaluate_run, run, env=Bimodal, seed=5, num_envs=num_envs)
    assert evaluate(episodes=10)["scores"] == expected[:10] and set(expected[:10]) == {1, 20}
    assert (max(batch_sizes), sum(batch_sizes)) == (num_envs or QUICK["num_envs"], sum(expected[:10]))
    for frames in (1, 50, 130):
        assert evaluate(frames=frames)["scores"] == fill(frames, expected)


@MODES
def test_each_sub_env_plays_its_share_whatever_the_lengths(run, mode, batch_sizes):
    def factory():
        return SyncVectorEnv([Bimodal] * 3, autoreset_mode=mode)

    seed = derive_seed(0, "playing episode", 0)
    by_env = [lengths(Bimodal(), [seed + i] + [None] * 9) for i in range(3)]
    expected = [length for one_each in zip(*by_env, strict=True) for length in one_each]
    assert asyncrl.evaluate_run(run, env=factory, episodes=8)["scores"] == expected[:8]
    assert (max(batch_sizes), sum(batch_sizes)) == (3, sum(expected[:8])) and set(expected[:8]) == {1, 20}
    assert asyncrl.evaluate_run(run, env=factory, frames=70)["scores"] == fill(70, expected)


@MODES
def test_a_sub_env_that_was_cut_off_starts_its_next_episode_from_the_beginning(run, mode):
    def factory():
        return SyncVectorEnv([partial(Counter, n) for n in (2, 6, 10**9)], autoreset_mode=mode)

    result = asyncrl.evaluate_run(run, env=factory, episodes=12, max_episode_steps=5)
    assert (result["scores"], result["capped"]) == ([2, 5, 5] * 4, 8)


@given(st.lists(st.integers(1, 9), min_size=30, max_size=30), st.integers(1, 30), st.randoms())
def test_a_budget_counts_the_same_episodes_in_whatever_order_their_steps_come(lengths, budget, random):
    steps, quota = [i for i, length in enumerate(lengths) for _ in range(length)], Quota(1, budget)
    random.shuffle(steps)
    for index in steps:
        quota.record(index, 1)
    assert [length for i, length in enumerate(lengths) if quota.counts(i)] == fill(budget, lengths)


def test_a_wide_vector_env_has_only_its_counted_episodes_in_the_batch_and_gets_legal_actions(run, batch_sizes):
    class Wide(VectorEnv):
        num_envs, metadata = 4096, {"autoreset_mode": AutoresetMode.SAME_STEP}
        single_observation_space, single_action_space = Counter.observation_space, Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return self.observe()

        def observe(self):
            self.legal = (np.arange(4096) + self.t) % 2
            return np.zeros((4096, 2)), {"action_mask": np.eye(2, dtype=bool)[self.legal]}

        def step(self, actions):
            assert (actions == self.legal).all()
            self.t += 1
            obs, info = self.observe()
            return obs, np.ones(4096), self.t % (1 + np.arange(4096)) == 0, np.zeros(4096, bool), info

    assert asyncrl.evaluate_run(run, env=Wide, episodes=3)["scores"] == [1, 2, 3]
    assert batch_sizes == [3, 2, 1]
    with pytest.raises(asyncrl.SettingsError, match=r"vector env of 4096 envs.*Leave out --num_envs"):
        asyncrl.evaluate_run(run, env=Wide, num_envs=8)


@pytest.mark.parametrize("end_key", [None, "lost"])
def test_each_episode_of_a_batch_has_its_own_state_and_previous_reward(recurrent_run, end_key):
    policy, env, expected = asyncrl.load_policy(recurrent_run), Drifting(), []
    for index in range(10):
        obs, _ = env.reset(seed=derive_seed(0, "playing episode", index))
        state, rewards, ended = None, [0.0], False
        while not ended:
            action, state = policy.act(obs, state, True, rewards[-1])
            obs, reward, ended, _, info = env.step(action)
            state, rewards = None if info.get(end_key) else state, [*rewards, reward]
        expected.append(sum(rewards))
    env_spec = dataclasses.replace(find_env_spec(Drifting, {}), episode_end_key=end_key)
    settings = build(PlaySettings, {"deterministic": True})
    player = make_player(recurrent_run, load(recurrent_run), env_spec, settings, range(3))
    assert [episode.score for episode in player.play_all(Quota(10), 0)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
        ),
    ],
)
def test_act_batch_acts_as_act_does_on_each_env(recurrent_run, device):
    single, batched = asyncrl.load_policy(recurrent_run), asyncrl.load_policy(recurrent_run, device=device)
    random, state, states = np.random.default_rng(0), None, [None] * 3
    for _ in range(8):
        obs, rewards, starts = random.normal(size=(3, 2)), random.normal(size=3), random.random(3) < 0.3
        tensor = torch.from_numpy(obs).to(device)
        actions, state = batched.act_batch(tensor, state, True, episode_starts=starts, rewards=rewards)
        for i in range(3):
            action, states[i] = single.act(obs[i], None if starts[i] else states[i], True, rewards[i])
            assert actions[i] == pytest.approx(action, rel=1e-5 if device == "cpu" else 1e-2, abs=1e-6)
    assert len(set(asyncrl.evaluate_run(recurrent_run, env=Drifting, episodes=4, device=device)["scores"])) == 4


def test_act_batch_names_what_does_not_fit_the_batch(run):
    policy, obs = asyncrl.load_policy(run), np.zeros((3, 2))
    for arguments, message in (
        ({"observations": obs[0]}, "first axis of envs"),
        ({"state": policy.act_batch(obs[:2])[1]}, "state is for 2 envs"),
        ({"rewards": [0, 1]}, "rewards has shape"),
        ({"episode_starts": True}, "episode_starts has shape"),
        ({"action_masks": np.ones(2)}, "one mask for each of the 3 envs"),
        ({"action_masks": np.ones((3, 5))}, "has 5 entries"),
        ({"action_masks": [[1, 1], [1, -1], [1, 1]]}, "must hold 1 for a legal choice"),
        ({"action_masks": [[1, 1], [0, 0], [1, 1]]}, "allows no action"),
    ):
        with pytest.raises(ValueError, match=message):
            policy.act_batch(**{"observations": obs} | arguments)


def test_masks_are_read_alike_by_env_and_by_head():
    spaces = Spaces(Masked.observation_space, MultiDiscrete([2, 3]), masked=True)
    heads = np.array([[0, 1], [0, 0]]), np.array([[1, 0, 1], [0, 1, 0]])
    flat = np.concatenate(heads, axis=1)
    for masks in (heads, flat, tuple(flat), list(zip(*heads, strict=True))):
        assert read_masks(spaces, masks, np.ones(2, bool)).tolist() == [[0, 1, 1, 0, 1], [1, 0, 0, 1, 0]]


def test_a_device_that_is_not_there_is_refused_and_auto_finds_one(run):
    for use in (asyncrl.load_policy, asyncrl.evaluate_run):
        with pytest.raises(asyncrl.SettingsError, match="--device=cuda:99: PyTorch"):
            use(run, device="gpu:99")
        with pytest.raises(asyncrl.SettingsError, match="choose from auto, cpu"):
            use(run, device="tpu")
    assert asyncrl.evaluate_run(run, env=Counter, episodes=1, device="auto")["mean"] == 3


def tracked(built, closed, licences=99, fails=None):
    class Tracked(Counter):
        def __init__(self, env_index):
            super().__init__()
            assert len(built) - len(closed) < licences, "no licence left"
            self.index = env_index
            built.append(env_index)

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.nan if self.index == fails else reward, *rest

        def close(self):
            closed.append(self.index)

    return Tracked


@pytest.mark.parametrize(("episodes", "licences", "envs"), [(9, 99, 4), (2, 99, 2), (9, 3, 3)])
def test_no_more_envs_are_built_than_are_needed_or_can_exist(run, episodes, licences, envs, capsys):
    built, closed = [], []
    assert asyncrl.evaluate_run(run, env=tracked(built, closed, licences), episodes=episodes)["episodes"] == episodes
    assert built[1:] == sorted(closed[1:]) == list(range(envs))  # the first is the probe
    assert ("no licence left" in capsys.readouterr().err) == (licences == 3)


def test_every_env_is_closed_when_one_fails(run):
    built, closed = [], []
    with pytest.raises(asyncrl.RunError, match="the reward is nan"):
        asyncrl.evaluate_run(run, env=tracked(built, closed, fails=2))
    assert sorted(closed) == [0, 0, 1, 2, 3]


def test_a_factory_that_returns_one_object_plays_one_episode_at_a_time(run):
    env = Counter(5)
    assert asyncrl.evaluate_run(run, env=lambda: gymnasium.Wrapper(env), episodes=4)["scores"] == [5] * 4


def test_the_evaluators_of_two_policies_have_env_indices_of_their_own(tmp_path):
    built, closed = [], []
    train(tmp_path, env=tracked(built, closed), num_policies=2, eval_every_steps=10**6, eval_episodes=5)
    assert sorted(built[1:]) == sorted(closed[1:]) == list(range(8))
