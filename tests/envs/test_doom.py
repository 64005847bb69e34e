"""The real engine and maps."""

import hashlib
from pathlib import Path

import envpool_assets
import numpy as np
import psutil
import pytest
from test_envs import roll_out

import asyncrl
from asyncrl.core.spaces import Spaces
from asyncrl.envs.doom import env as doom_env
from asyncrl.envs.doom.tasks import DOOM_SCENARIOS

HEADS = {
    "doom_battle": (3, 3, 2, 2, 11),
    "doom_battle2": (3, 3, 2, 2, 11),
    "doom_benchmark": (9,),
    "doom_basic": (4,),
    "doom_deadly_corridor": (3, 3, 3, 2),
    "doom_defend_the_center": (3, 2),
    "doom_defend_the_line": (3, 2),
    "doom_my_way_home": (3, 3),
    "doom_health_gathering": (5,),
    "doom_health_gathering_supreme": (5,),
}


def play(env, seed, action=None):
    """Every step's results, for one episode."""
    env.reset(seed=seed)
    env.action_space.seed(seed)
    steps = []
    while not (steps and (steps[-1][2] or steps[-1][3])):
        steps.append(env.step(env.action_space.sample() if action is None else action))
    return steps


def screen(obs):
    return obs["screen"] if isinstance(obs, dict) else obs


@pytest.mark.parametrize("name", DOOM_SCENARIOS)
def test_every_scenario_plays_repeatably_and_leaves_no_file(name):
    with asyncrl.make_env(name) as env:
        assert Spaces(env.observation_space, env.action_space).action_choices == HEADS[name]
        first, other, again = play(env, 1), play(env, 2), play(env, 1)
        # Only its own files, since another test's engine may be starting just now.
        engine_files = [Path(mapped.path) for mapped in psutil.Process().memory_maps() if "/ViZDoom" in mapped.path]
        assert len(engine_files) >= 3
        assert not [*filter(Path.exists, engine_files), *Path("/dev/shm").glob(f"*{env._game.get_instance_id()}*")]
    assert all(env.observation_space.contains(step[0]) for step in first)
    assert [step[1:] for step in first] == [step[1:] for step in again]
    assert np.array_equal(screen(first[-1][0]), screen(again[-1][0]))
    assert not np.array_equal(screen(first[-1][0]), screen(other[-1][0]))
    assert not list(Path().iterdir())


def test_the_battle_maps_are_the_published_ones():
    maps = envpool_assets.asset_path() / "vizdoom" / "maps"
    sums = [
        hashlib.md5((maps / DOOM_SCENARIOS[name].wad).read_bytes()).hexdigest()
        for name in ("doom_battle", "doom_battle2")
    ]
    assert sums == ["4755d4bb4317488205a7a7af09c8e9a1", "31b9ccfa8c2195043af03eb8f9240275"]


def test_a_frame_is_the_engines_rgb_picture_shrunk_by_nearest_neighbour():
    with asyncrl.make_env("doom_my_way_home") as env:
        obs, _ = env.reset(seed=0)
        game = env._start_engine("RES_160X120")
        game.set_seed(env._game.get_seed())
        game.new_episode()
        picture = game.get_state().screen_buffer
        game.close()
    expected = [[picture[y * 120 // 72, x * 160 // 128] for x in range(128)] for y in range(72)]
    assert np.array_equal(obs, expected)


@pytest.mark.parametrize(("name", "steps", "score"), [("doom_basic", 75, -3.0), ("doom_my_way_home", 525, -0.21)])
def test_the_time_limit_is_a_truncation_with_a_real_frame(name, steps, score):
    with asyncrl.make_env(name) as env:
        episode = play(env, 0, action=np.zeros(env.action_space.shape, int))
    obs, _, terminated, truncated, info = episode[-1]
    assert (len(episode), terminated, truncated) == (steps, False, True)
    assert info["score"] == pytest.approx(score)
    assert obs.std() > 10


def test_battle_rewards_kills_and_shaping_and_scores_kills_alone():
    with asyncrl.make_env("doom_battle") as env:
        episodes = [play(env, seed) for seed in range(6)]
    assert sum(episode[-1][4]["score"] for episode in episodes) > 0
    for episode in episodes:
        assert episode[0][4]["score"] == 0
        assert episode[0][0]["measurements"][[0, 2, 6]] == pytest.approx([2, 100 / 30, 0.2])
        for t in range(5, len(episode) - 1):
            before, now = (episode[i][0]["measurements"] for i in (t - 1, t))
            kills, health = 10 * (now[4] - before[4]), 30 * (now[2] - before[2])
            shaping = health * (0.005 if health > 0 else 0.003) + 0.002 * (now[1] > 0)
            if now[0] == 2:
                assert episode[t][1] == pytest.approx(kills + shaping, abs=1e-5)
        assert episode[-1][4]["score"] == round(10 * episode[-2][0]["measurements"][4] + episode[-1][1])


def test_health_gathering_rewards_medkits_but_scores_only_time():
    with asyncrl.make_env("doom_health_gathering") as env:
        episodes = [play(env, seed) for seed in range(3)]
    assert {round(step[1], 2) for episode in episodes for step in episode[:-1]} == {0.04, 1.04}
    assert all(episode[-1][4]["score"] == pytest.approx(0.04 * len(episode), abs=0.04) for episode in episodes)


@pytest.mark.parametrize("name", ["doom_battle", "doom_basic"])
def test_rendering_shows_the_same_game_and_changes_nothing_that_the_policy_sees(name):
    with asyncrl.make_env(name) as plain, asyncrl.make_env(name, render_mode="rgb_array_list") as rendering:
        for seed in (3, 4):
            expected = play(plain, seed)
            rendering.reset(seed=seed)
            rendering.action_space.seed(seed)
            assert len(rendering.render()) == 1
            for obs, *rest in expected[:-1]:
                rendered_obs, *results = rendering.step(rendering.action_space.sample())
                assert np.array_equal(screen(rendered_obs), screen(obs))
                assert results == rest
                assert [frame.shape for frame in rendering.render()] == [(480, 640, 3)] * 4
                assert rendering._render_game.get_server_state().tic == rendering._game.get_server_state().tic
                assert np.array_equal(
                    rendering._render_game.get_state().game_variables, rendering._game.get_state().game_variables
                )
            assert rendering.step(rendering.action_space.sample())[1:] == expected[-1][1:]


def test_an_old_engine_is_replaced_by_a_new_one_that_plays_the_same_game(monkeypatch):
    monkeypatch.setattr(doom_env, "_EPISODES_PER_ENGINE", 2)
    before, engines, episodes = set(psutil.Process().children()), [], []
    with asyncrl.make_env("doom_basic") as env:
        for _ in range(5):
            episodes.append([step[1:] for step in play(env, 1)])
            (engine,) = set(psutil.Process().children()) - before
            engines.append(engine)
    assert [engines.index(engine) for engine in engines] == [0, 0, 2, 2, 4]
    assert episodes == [episodes[0]] * 5


def test_a_killed_engine_is_rebuilt():
    before, steps = set(psutil.Process().children()), iter(range(100))

    def action(timestep):
        if next(steps) == 2:
            (engine,) = set(psutil.Process().children()) - before
            engine.kill()
        return 0

    x, faults = roll_out("doom_basic", 5, action=action)
    assert len(faults) == 1
    assert x["valid"][:, 0].tolist() == [True, True, False, True, True]
    assert set(psutil.Process().children()) == before
