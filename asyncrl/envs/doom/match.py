"""Doom deathmatches: one player against bots as a Gymnasium env, and two players as a parallel env."""

import contextlib
import functools
import itertools
import re
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
import vizdoom
from gymnasium.spaces import Box, Dict, MultiDiscrete

from asyncrl.core.errors import SettingsError
from asyncrl.envs.doom.engine import configure, launch
from asyncrl.envs.doom.namespace import NoNamespaceError, isolating_launcher
from asyncrl.envs.doom.player import Buttons, FrameRecorder, downsample, observation_space
from asyncrl.envs.doom.shaping import MATCH_VARIABLES, PlayerState, match_shaping
from asyncrl.envs.doom.tasks import DOOM_MATCHES, MATCH_FRAME_SKIP, TICS_PER_SECOND, DoomMatch
from asyncrl.system.descriptors import silenced

_RULES = ("forcerespawn", "noautoaim", "respawnprotect", "spawnfarthest", "nocrouch", "nojump", "nofreelook", "noexit")
_MAX_BOTS = 15


class _Engines:
    """One engine per player of a match. The first is the host. A match can be seeded only when its engines start."""

    def __init__(
        self, match: DoomMatch, wad: Path, level: str, bots: int, open_ports: bool, resolution: str, seed: int
    ) -> None:
        self._bots = bots
        self.games = [
            configure(match.scenario, wad, Buttons(match.scenario.heads).names, MATCH_VARIABLES, resolution)
            for _ in range(match.players)
        ]
        port = _free_port() if match.players > 1 else None
        rules = f"-deathmatch {' '.join(f'+sv_{rule} 1' for rule in _RULES)} +viz_respawn_delay {match.respawn_sec}"
        for i, game in enumerate(self.games):
            game.set_doom_map(level)
            game.set_seed(seed)
            hosting = f"-host {match.players} {rules}"
            if port:
                hosting += f" -port {port} -netmode 0"
            game.add_game_args(f"{f'-join 127.0.0.1:{port}' if i else hosting} +name player_{i} +colorset {i}")
        self._client_pool = ThreadPoolExecutor(max(match.players - 1, 1), "asyncrl doom client")
        with contextlib.ExitStack() as stack:
            if port and not open_ports:
                stack.enter_context(_isolated(self.games))
            if port:
                stack.enter_context(silenced())  # the engines log every packet while they connect
            self._processes = launch(*self.games)

    def new_game(self) -> None:
        self._run_on_all(lambda _, game: game.new_episode())
        if self._bots:
            for command in ("removebots", *["addbot"] * self._bots):
                self.games[0].send_game_command(command)

    def advance(self, pressed: list[list[float]], tics: int, render: bool) -> None:
        """Each engine waits for the others on every tic, so all must be advanced at once."""

        def advance(i: int, game: vizdoom.DoomGame) -> None:
            game.set_action(pressed[i])
            game.advance_action(tics, render)

        self._run_on_all(advance)

    def close(self) -> None:
        self._run_on_all(lambda _, game: game.close())
        self._client_pool.shutdown()

    def _run_on_all(self, call: Any) -> None:
        def call_or_kill_all(i: int) -> None:
            try:
                call(i, self.games[i])
            except Exception:
                for process in self._processes:  # the others would wait for this one for ever
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                raise

        clients = [self._client_pool.submit(call_or_kill_all, i) for i in range(1, len(self.games))]
        call_or_kill_all(0)
        for client in clients:
            client.result()


class DoomPlayers:
    """A match with PettingZoo's parallel API, which ends only at its time limit. `info["score"]` is in frags.

    `wad` and `map` name another arena. To render, a second engine plays the same game at 640x480. With two players
    an input can arrive a tic late, so games are not reproducible. Their engines then render at 640x480 themselves,
    and the players observe every fourth pixel.

    Two players' engines get a network namespace of their own. With `open_ports` they listen on every interface.
    """

    def __init__(
        self,
        name: str,
        wad: str | None = None,
        map: str = "map01",
        bots: int | None = None,
        minutes: float = 4,
        render_mode: str | None = None,
        open_ports: bool = False,
    ) -> None:
        match = DOOM_MATCHES[name]
        arena = _find_arena(wad or match.scenario.wad, map)
        bots = match.bots if bots is None else bots
        max_bots = _MAX_BOTS if match.players == 1 else 0
        if type(bots) is not int or not 0 <= bots <= max_bots:
            raise SettingsError(f"--env_kwargs: {name} takes 0 to {max_bots} bots, not {bots!r}.")
        if not (isinstance(minutes, int | float) and minutes > 0):
            raise SettingsError(f"--env_kwargs: minutes must be a number above 0, not {minutes!r}.")
        if not isinstance(open_ports, bool):
            raise SettingsError(f"--env_kwargs: open_ports must be true or false, not {open_ports!r}.")
        self._limit_tics, self._buttons = minutes * 60 * TICS_PER_SECOND, Buttons(match.scenario.heads)
        self.possible_agents = [f"player_{i}" for i in range(match.players)]
        self.agents: list[str] = []
        self.reward_shaping = {agent: match_shaping(duel=match.players > 1) for agent in self.possible_agents}
        self._spaces = observation_space(measurements=True), self._buttons.space
        self._frames = FrameRecorder(render_mode, MATCH_FRAME_SKIP)
        self.render_mode, self.metadata, self.render = render_mode, self._frames.metadata, self._frames.take
        self._launch = functools.partial(_Engines, match, *arena, bots, open_ports)
        small, large = "RES_160X120", "RES_640X480"
        self._resolutions = [small] if not render_mode else [large] if match.players > 1 else [small, large]
        self._running: list[_Engines] = []
        """Observations come from the first entry, and `render` uses the last."""

    def observation_space(self, agent: str) -> Box | Dict:
        return self._spaces[0]

    def action_space(self, agent: str) -> MultiDiscrete:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None or not self._running:
            self.close()
            game_seed = int(np.random.default_rng(seed).integers(2**31))
            for resolution in self._resolutions:
                self._running.append(self._launch(resolution, game_seed))
        for engines in self._running:
            engines.new_game()
        self._frames.restart(self._running[-1].games[0] if self.render_mode else None)
        self.agents, self._tics = list(self.possible_agents), 0
        states = self._states()
        self._players = {agent: PlayerState(state.game_variables) for agent, state in states.items()}
        return self._observations(states), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        pressed = [self._buttons.press(actions[agent]) for agent in self.agents]
        # With several players, an engine that is asked for more than one tic can hold the others up for ever.
        for engines in self._running:
            rendered = bool(self.render_mode) and engines is self._running[-1]
            calls = MATCH_FRAME_SKIP if rendered or len(pressed) > 1 else 1
            for call in range(calls):
                engines.advance(pressed, MATCH_FRAME_SKIP // calls, render=rendered or call == calls - 1)
                self._frames.record(engines.games[0] if rendered else None)
        self._tics += MATCH_FRAME_SKIP
        states, over = self._states(), self._tics >= self._limit_tics
        rewards = {a: self._players[a].reward(x.game_variables, self.reward_shaping[a]) for a, x in states.items()}
        infos = {agent: {"score": player.frags} for agent, player in self._players.items()}
        self.agents = [] if over else self.agents
        return self._observations(states), rewards, dict.fromkeys(states, False), dict.fromkeys(states, over), infos

    def close(self) -> None:
        while self._running:
            self._running.pop().close()

    def _states(self) -> dict[str, Any]:
        games = zip(self.possible_agents, self._running[0].games, strict=True)
        return {agent: game.get_state() for agent, game in games}

    def _observations(self, states: Mapping[str, Any]) -> dict[str, Any]:
        return {
            agent: {"measurements": self._players[agent].measurements(), "screen": _screen(state.screen_buffer)}
            for agent, state in states.items()
        }


class DoomBots(gymnasium.Env[Any, Any]):
    """A match of one player against bots, which opens no socket."""

    def __init__(
        self,
        name: str,
        wad: str | None = None,
        map: str = "map01",
        bots: int | None = None,
        minutes: float = 4,
        render_mode: str | None = None,
    ) -> None:
        match = self._match = DoomPlayers(name, wad, map, bots, minutes, render_mode)
        [self._player] = match.possible_agents
        self.observation_space, self.action_space = (
            match.observation_space(self._player),
            match.action_space(self._player),
        )
        self.reward_shaping = match.reward_shaping[self._player]
        self.render_mode, self.metadata = render_mode, match.metadata

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._match.reset(seed)[0][self._player], {}

    def step(self, action: Any) -> Any:
        self._match.reward_shaping[self._player] = self.reward_shaping
        return tuple(values[self._player] for values in self._match.step({self._player: action}))

    def render(self) -> Any:
        return self._match.render()

    def close(self) -> None:
        self._match.close()


@contextlib.contextmanager
def _isolated(games: list[vizdoom.DoomGame]) -> Iterator[None]:
    """Engines started in this block can reach each other, and nothing else can reach them."""
    try:
        with isolating_launcher(vizdoom.exe_path) as launcher:
            for game in games:
                game.set_vizdoom_path(launcher)
            yield
    except NoNamespaceError as error:
        raise SettingsError(
            "Doom's engines listen on every interface and accept any client, so a duel needs a network "
            f"namespace, and none can be made here ({error}). Allow user namespaces, or on a network that you trust "
            """give --env_kwargs '{"open_ports": true}', """
            "or the same as --eval_env_kwargs to play a saved run."
        ) from None


def _screen(frame: np.ndarray) -> np.ndarray:
    step = len(frame) // 120
    return downsample(frame[step // 2 :: step, step // 2 :: step])


def _find_arena(wad: Any, level: Any) -> tuple[Path, str]:
    candidates = Path(str(wad)).expanduser().absolute(), Path(vizdoom.scenarios_path) / str(wad)
    if not (path := next(filter(Path.is_file, candidates), None)):
        raise SettingsError(
            f"--env_kwargs: there is no file {candidates[0]}. Give wad a path, or one of vizdoom's names."
        )
    data = path.read_bytes()
    if data[:4] not in (b"PWAD", b"IWAD"):
        raise SettingsError(f"--env_kwargs: {path} is not a WAD file. Name another wad.")
    directory = data[int.from_bytes(data[8:12], "little") :]
    names = [
        directory[offset + 8 : offset + 16].partition(b"\0")[0].decode("latin-1").lower()
        for offset in range(0, len(directory), 16)
    ]
    levels = [a for a, b in itertools.pairwise(names) if b in ("things", "textmap") and re.fullmatch(r"\w+", a)]
    if str(level).lower() not in levels:
        raise SettingsError(f"--env_kwargs: {path.name} has no map {level!r}. Choose from {levels}.")
    return path, level.lower()


def _free_port() -> int:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
