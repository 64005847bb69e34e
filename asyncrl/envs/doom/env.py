"""A single-player Doom scenario as a Gymnasium env."""

from pathlib import Path
from typing import Any

import envpool_assets
import gymnasium
import numpy as np
import vizdoom

from asyncrl.envs.doom.engine import configure, launch
from asyncrl.envs.doom.guidance import Guidance
from asyncrl.envs.doom.player import MEASUREMENTS, Buttons, FrameRecorder, downsample, observation_space
from asyncrl.envs.doom.shaping import HOLDING_STEPS
from asyncrl.envs.doom.tasks import DOOM_SCENARIOS

FRAME_SKIP = 4
_VARIABLES = ("SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "HEALTH", "USER2")
_SHAPINGS = {
    "battle": {"health_rise": 0.005, "health_fall": -0.003, "holding": 0.002},
    "health": {"medkit": 1.0},
    None: {},
}
_EPISODES_PER_ENGINE = 2000  # an engine leaks 1.5 KiB for each


class DoomEnv(gymnasium.Env[Any, Any]):
    """`info` holds the episode's `score` so far: kills on the battle maps, else the unshaped reward.
    `surroundings`, `travel` and `aim` each add the entry of that name, from `Guidance`.

    To render, a second engine plays the same game at 640x480, from the same seed and the same buttons, so the
    policy's frames are untouched.
    """

    def __init__(
        self,
        name: str,
        render_mode: str | None = None,
        surroundings: bool = False,
        travel: bool = False,
        aim: bool = False,
    ) -> None:
        self._guidance = Guidance(surroundings, travel, aim)
        scenario = self._scenario = DOOM_SCENARIOS[name]
        self._buttons, self._frames = Buttons(scenario.heads), FrameRecorder(render_mode, FRAME_SKIP)
        self.render_mode, self.metadata = render_mode, self._frames.metadata
        self.observation_space, self.action_space = observation_space(scenario.measurements), self._buttons.space
        self.reward_shaping = dict(_SHAPINGS[scenario.shaping])
        self._start_engines()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._episodes >= _EPISODES_PER_ENGINE:
            self.close()
            self._start_engines()
        self._episodes += 1
        episode_seed = int(self.np_random.integers(2**31))
        for game in filter(None, (self._game, self._render_game)):
            game.set_seed(episode_seed)
            game.new_episode()
        self._steps, self._unshaped, self._held_for = 0, 0.0, 0
        self._frames.restart(self._render_game)
        self._read_state()
        return self._observation(), dict(self._info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        pressed = self._buttons.press(action)
        reward = self._game.make_action(pressed, FRAME_SKIP) * self._scenario.reward_scale
        self._step_render_game(pressed)
        self._steps += 1
        self._unshaped += reward

        terminated = self._game.is_episode_finished()
        limit = self._scenario.limit_tics
        truncated = not terminated and limit is not None and self._steps * FRAME_SKIP >= limit
        weapon, health = self._weapon, self._health
        if not terminated:  # there is no frame after the end, and nothing is learnt from one
            self._read_state()
        else:
            self._kills = self._game.get_game_variable(vizdoom.GameVariable.USER2)
        if not (terminated or truncated):
            reward += self._shaping(weapon, health)
        score = self._kills if self._scenario.battle_map else self._unshaped
        return self._observation(), reward, terminated, truncated, {"score": score, **self._info}

    def render(self) -> Any:
        return self._frames.take()

    def close(self) -> None:
        for game in filter(None, (self._game, self._render_game)):
            game.close()

    def _start_engines(self) -> None:
        self._episodes = 0
        self._game = self._start_engine("RES_160X120", self._guidance)
        self._render_game = self._start_engine("RES_640X480") if self.render_mode else None

    def _start_engine(self, resolution: str, guidance: Guidance | None = None) -> vizdoom.DoomGame:
        scenario = self._scenario
        maps = envpool_assets.asset_path() / "vizdoom" / "maps" if scenario.battle_map else Path(vizdoom.scenarios_path)
        game = configure(scenario, maps / scenario.wad, self._buttons.names, _VARIABLES, resolution)
        if guidance:
            guidance.configure(game)
        launch(game)
        return game

    def _read_state(self) -> None:
        state = self._game.get_state()
        assert state is not None and state.game_variables is not None
        self._screen = state.screen_buffer
        self._weapon, self._ammo, self._health, self._kills = (max(v, 0.0) for v in state.game_variables.tolist())
        self._info = self._guidance.info(self._game, state, armed=self._ammo > 0, first=self._steps == 0)

    def _observation(self) -> Any:
        screen = downsample(self._screen)
        if not self._scenario.measurements:
            return screen
        # The layout is shared with deathmatches. Armour and the inventory stay 0, and there is one player.
        measurements = np.zeros(MEASUREMENTS, np.float32)
        measurements[:7] = self._weapon, min(self._ammo / 15, 5), self._health / 30, 0, self._kills / 10, 0, 1 / 5
        return {"measurements": measurements, "screen": screen}

    def _shaping(self, weapon_before: float, health_before: float) -> float:
        gain, shaping = self._health - health_before, self.reward_shaping
        if self._scenario.shaping == "health":
            return shaping["medkit"] if gain > 0 else 0.0
        if self._scenario.shaping != "battle":
            return 0.0
        self._held_for = self._held_for + 1 if self._weapon == weapon_before else 1
        holding = shaping["holding"] if self._held_for >= HOLDING_STEPS and self._ammo > 0 else 0.0
        return 0.0 if self._steps == 1 else holding + abs(gain) * shaping["health_rise" if gain > 0 else "health_fall"]

    def _step_render_game(self, pressed: list[float]) -> None:
        if self._render_game:
            for _ in range(FRAME_SKIP):
                self._render_game.make_action(pressed, 1)
                self._frames.record(self._render_game)
