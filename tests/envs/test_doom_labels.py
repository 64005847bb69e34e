import numpy as np
import pytest

from asyncrl.envs.doom.env import DoomEnv


@pytest.mark.parametrize("name", ["doom_battle", "doom_battle2"])
def test_labels_say_what_the_segmented_frame_shows_and_leave_the_game_as_it_is(name):
    with DoomEnv(name, surroundings=True) as env, DoomEnv(name) as plain:
        env.action_space.seed(0)
        seen, covered = [], []
        for seed in range(12):
            np.testing.assert_equal(env.reset(seed=seed)[0], plain.reset(seed=seed)[0])
            for _ in range(40):
                *step, info = env.step(action := env.action_space.sample())
                np.testing.assert_equal(step, list(plain.step(action)[:4]))
                if step[2]:
                    break
                state, expected = env._game.get_state(), []
                for kind, columns in (("DoomImp", 8), ("Clip", 3)):
                    values = [thing.value for thing in state.labels if thing.object_name == kind]
                    xs = np.isin(state.labels_buffer, values).any(0).nonzero()[0]
                    expected += [column in xs * columns // 160 for column in range(columns)]
                assert (info["surroundings"][:11] >= expected).all()
                covered.append(info["surroundings"][:11] > expected)  # by another sprite
                depths = state.depth_buffer[40, [16, 48, 80, 112, 144]]
                np.testing.assert_allclose(np.expm1(info["surroundings"][11:]), depths, rtol=1e-5)
                seen.append(info["surroundings"])
    assert np.sum(covered) < 0.1 * np.sum(np.array(seen)[:, :11])
    assert np.std(seen, 0).all()
