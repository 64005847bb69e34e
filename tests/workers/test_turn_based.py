"""Turn-based games."""

import asyncio

import numpy as np
import pytest
import torch
from helpers import PROCESSES, QUICK, in_process, plan_run, read_json
from user_games import Scripted, turn_based

import asyncrl
from asyncrl.core.trajectory import STATE, step_fields
from asyncrl.envs.batch import turn_based as batch_module
from asyncrl.envs.batch.factory import open_shard
from asyncrl.envs.policy_mapping import EnvShard, PolicyAgents
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec
from asyncrl.shared_mem.slots import Slots

pytestmark = pytest.mark.filterwarnings("ignore:The old environment creation API")
TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"


def roll_out(rollout, slots=1, reward_scale=1.0, **kwargs):
    """Each field of one game's trajectories, joined, as [agent, time]. The policy's state counts its own moves."""
    found = probe(find_env_spec(Scripted, kwargs | {"fault": None}))
    env_spec, count = found.completed(find_env_spec(Scripted, kwargs, {"info_keys": ("turn",)})), len(found.agents)
    shard, faults = EnvShard(range(1), (PolicyAgents(0, 0, range(count)),), ((0,) * count,)), []
    envs = open_shard(env_spec, [found.spaces], shard, 0, faults.append, reward_scale)
    memory = Slots(step_fields(found.spaces, ("turn",)), rollout, [count], 1)
    trajectory, timestep = memory.trajectory(0), memory.timesteps(1)[0] | {STATE: memory.live_state(0)}
    envs.allocate([trajectory])
    envs.reset_groups([timestep])
    parts = []
    for _ in range(slots):
        while not envs.full:
            assert envs.write_inputs([timestep]) == [1]
            timestep["action"][0] = timestep["obs"][0] % 3
            timestep[STATE][0] = 1 if timestep["first"][0] else timestep[STATE][0] + 1
            envs.step_groups([timestep], [timestep])
        envs.move_to([trajectory])
        parts.append({name: x[None].copy() if name == STATE else x[:-1].copy() for name, x in trajectory.items()})
    joined = {name: np.concatenate([part[name] for part in parts]) for name in trajectory}
    return {name: x.reshape(len(x), count).T for name, x in joined.items()}, faults


def test_an_agent_has_only_its_own_turns_and_its_last_action_gets_the_others_rewards():
    x, faults = roll_out(1, slots=4, reward_scale=2.0)
    assert not faults
    assert x["valid"].all()
    assert x["obs"].tolist() == [[1, 3, 1, 3], [2, 4, 2, 4]]
    assert x["action"].tolist() == [[1, 0, 1, 0], [2, 1, 2, 1]]
    assert (x["reward"] / 2).tolist() == [[21, 41, 21, 41], [31, 1, 31, 1]]
    assert x["terminated"].tolist() == [[0, 1, 0, 1]] * 2
    assert x["first"].tolist() == [[1, 0, 1, 0]] * 2
    assert x["prev_action"].tolist() == [[0, 1, 0, 1], [0, 2, 0, 2]]
    assert (x["prev_reward"] / 2).tolist() == [[0, 21, 0, 21], [0, 31, 0, 31]]
    assert x[STATE].tolist() == [[0, 1, 2, 1]] * 2
    assert x["episode_length"].tolist() == [[0, 2, 0, 2]] * 2
    assert x["episode_score"][:, 1].tolist() == [62, 42]  # b earned 10 before its first move
    assert x["episode_info/turn"][:, 1].tolist() == [4, 4]


def test_a_truncated_agent_bootstraps_from_its_final_observation():
    x, _ = roll_out(4, truncate=True)
    assert x["obs"].tolist() == [[1, 3, 5, 1], [2, 4, 5, 2]]
    assert x["valid"].tolist() == [[1, 1, 0, 1]] * 2
    assert x["first"].tolist() == [[1, 0, 0, 1]] * 2
    assert not x["terminated"].any()


def test_an_agent_with_fewer_turns_is_padded_only_between_its_episodes():
    x, _ = roll_out(8, slots=20, order="aabaaba")
    assert x["valid"][0].all()
    turns = np.flatnonzero(x["valid"][1])
    assert len(turns) == pytest.approx(160 * 2 / 5, abs=6)
    assert x["obs"][1, turns].tolist() == ([3, 6] * 80)[: len(turns)]
    assert (turns[1::2] - turns[:-1:2] == 1).all()


def test_an_agent_that_falls_far_behind_is_truncated_and_loses_no_step(monkeypatch):
    monkeypatch.setattr(batch_module, "_MAX_LAG", 8)
    x, _ = roll_out(8, slots=10, order="aaab" * 100)
    valid, obs = x["valid"][1], x["obs"][1]
    assert obs[valid].tolist() == list(range(4, 4 * valid.sum() + 1, 4))
    cuts = np.flatnonzero(valid[:-1] & ~valid[1:])
    assert len(cuts) > 2
    assert (obs[cuts + 1] == obs[cuts] + 4).all()
    assert not x["first"][1, cuts + 1].any()


def test_a_first_mover_with_few_turns_does_not_hold_back_the_others_steps():
    x, _ = roll_out(8, slots=20, order="a" + "b" * 16)
    assert abs(x["valid"][0].sum() - x["valid"][1].sum() / 16) <= 2


def test_a_game_that_keeps_an_agent_waiting_is_broken(monkeypatch):
    monkeypatch.setattr(batch_module, "_MAX_WAIT", 20)
    _, faults = roll_out(4, order="b" + "a" * 1000)
    assert "has had no turn for 20 turns" in faults[0]


@pytest.mark.parametrize(("fault", "message"), [("raise", "the board fell"), ("nan", "NaN")])
def test_a_broken_game_ends_each_episode_at_its_last_usable_observation(fault, message):
    x, faults = roll_out(4, fault=fault)
    assert message in faults[0]
    assert x["obs"].tolist() == [[1, 3, 1, 3], [2, 2, 2, 2]]
    assert x["valid"].tolist() == [[1, 0, 1, 0], [0, 0, 0, 0]]
    assert x["first"].tolist() == [[1, 0, 1, 0], [1, 1, 1, 1]]


def test_a_recurrent_learner_sees_exactly_what_the_actor_saw():
    async def check():
        settings = QUICK | {"env": TICTACTOE, "use_rnn": True, "use_prev_action_reward": True, "normalize_input": False}
        async with asyncrl.Sampler(**settings, train_for_steps=600) as sampler:
            async for batch in sampler:
                valid, outputs = batch["valid"][:-1], sampler.evaluate(batch)
                for name in ("log_prob", "value"):
                    torch.testing.assert_close(outputs[name][:-1][valid], batch[name][:-1][valid], atol=1e-4, rtol=0)
            return sampler.metrics

    assert asyncio.run(check())["episodes"] > 100


@pytest.mark.parametrize("algo", ["appo", "ppo", "a3c", "dqn", "r2d2", "pqn"])
def test_waiting_agents_take_no_steps(algo):
    extra = {"replay_start": 64, "replay_ratio": 1} if algo in ("dqn", "r2d2") else {}
    game = {"env": Scripted, "env_kwargs": {"order": "aba"}}
    summary = asyncrl.run(**QUICK, **extra, **game, algo=algo, use_rnn=True, train_for_steps=600).summary
    assert summary["updates"] and not summary["restarts"]
    assert summary["steps"] / summary["episodes"] == pytest.approx(1.5, abs=0.06)


@pytest.mark.parametrize(
    "placement",
    [
        {},
        pytest.param(PROCESSES | {"serial_mode": False, "inference": "central"}, marks=pytest.mark.full),
        pytest.param(PROCESSES | {"serial_mode": False, "algo": "ppo"}, marks=pytest.mark.full),
    ],
    ids=["serial", "central", "synchronous"],
)
def test_mapped_policies_each_learn(placement):
    mapping = {"env": turn_based, "policy_mapping": {"caller_0": 0, "caller_1": 1}}
    run = asyncrl.run(**QUICK | mapping | placement, learning_rate=0.01, train_for_steps=1500).run_dir
    for policy in (0, 1):
        assert asyncrl.evaluate_run(run, env=turn_based, policy=policy, deterministic=True)["mean"] == 1


def test_the_pool_is_rated_and_the_win_rate_against_random_play_is_reported():
    result = asyncrl.run(**QUICK, env=TICTACTOE, self_play="pool", pool_every_steps=200, train_for_steps=600)
    assert not result.summary["restarts"]
    assert 0.2 < result.summary["eval_win_rate"] < 0.9
    assert result.summary["win_rate"] is not None
    assert "step 0" in str(read_json(result.run_dir / "ratings.json"))
    video = result.run_dir / "game.gif"
    assert in_process("enjoy", result.run_dir, "--env", TICTACTOE, "--opponent", "random", "--video", video) == 0
    assert video.stat().st_size


def test_seats_alternate_against_an_opponent():
    run = asyncrl.run(**QUICK, env=Scripted, train_for_steps=64).run_dir
    result = asyncrl.evaluate_run(run, env=Scripted, opponent="random", episodes=4)
    assert result["scores"] == [62, 42, 62, 42]
    assert (result["win_rate"], result["loss_rate"]) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("settings", "opponent"),
    [
        ({}, "random"),
        ({"eval_every_steps": 500}, "random"),
        ({"eval_every_steps": 0}, None),
        ({"num_policies": 2}, None),
        ({"env": Scripted}, None),
    ],
)
def test_only_zero_sum_self_play_evaluates_by_default(settings, opponent):
    config = plan_run(**{"env": TICTACTOE} | settings).config
    assert (config.eval_opponent, bool(config.eval_every_steps)) == (opponent, bool(opponent))
