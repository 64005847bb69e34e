"""How an Atari game is played and scored. Scores compare only within one protocol."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config.env_settings import EnvSettings
from asyncrl.config.fields import coerce
from asyncrl.core.errors import SettingsError
from asyncrl.envs.atari.scores import RANDOM_AND_HUMAN

FRAME_SKIP = 4
_NOOP_MAX = 30
_ALE_KWARGS = {
    "repeat_action_probability": "atari_sticky_actions",
    "full_action_space": "atari_full_action_space",
    "max_num_frames_per_episode": "atari_max_frames",
}


@dataclass(frozen=True)
class AtariProtocol:
    """Each field but the game is the setting `atari_<field>`."""

    game: str
    sticky_actions: float = 0.0
    noop_max: int = _NOOP_MAX
    episodic_life: bool = True
    clip_rewards: bool = True
    frame_size: int = 84
    frame_stack: int = 4
    max_frames: int = 108_000
    flicker: float = 0.0
    full_action_space: bool = False

    def with_overrides(self, kwargs: Mapping[str, Any], settings: Mapping[str, Any]) -> "AtariProtocol":
        """This protocol, overridden by the user's settings and by the ALE keyword arguments that map to a setting."""
        if unknown := [key for key in kwargs if key not in _ALE_KWARGS]:
            raise SettingsError(
                f"A built-in Atari env does not take {unknown[0]!r} in --env_kwargs. "
                "Use the --atari_ settings, or build the env in a custom factory."
            )
        wanted = {**settings, **coerce(EnvSettings, {_ALE_KWARGS[key]: value for key, value in kwargs.items()})}
        changes = {name: wanted[name] for name in self.settings() if wanted.get(name) is not None}
        if changes.get("atari_sticky_actions") == 0:  # with no no-op starts either, every game would be the same
            changes.setdefault("atari_noop_max", _NOOP_MAX)
        return dataclasses.replace(self, **{name.removeprefix("atari_"): value for name, value in changes.items()})

    def settings(self) -> dict[str, Any]:
        return {f"atari_{name}": value for name, value in vars(self).items() if name != "game"}

    def describe(self) -> dict[str, Any]:
        return {**vars(self), "frame_skip": FRAME_SKIP}

    def score_metrics(self, score: float | None) -> dict[str, float | None]:
        if score is None or self.game not in RANDOM_AND_HUMAN:
            return {"human_normalized_score": None}
        random, human = RANDOM_AND_HUMAN[self.game]
        return {"human_normalized_score": (score - random) / (human - random)}


def named_protocol(name: str) -> AtariProtocol | None:
    """The protocol that an env's name stands for, or None if the env is not a built-in Atari env."""
    if match := re.fullmatch(r"atari_(\w+?)(_flicker)?", name):
        game = next((game for game in RANDOM_AND_HUMAN if game.replace("_", "") == match[1].replace("_", "")), None)
        if game:
            return AtariProtocol(game, frame_stack=1, flicker=0.5) if match[2] else AtariProtocol(game)
    elif match := re.fullmatch(r"(?:ale_py:)?(ALE/\w+-v5|\w+NoFrameskip-v[04])", name):
        import ale_py  # noqa: F401  (it registers the ids)
        from gymnasium import registry

        if (spec := registry.get(match[1])) and spec.entry_point == "ale_py.env:AtariEnv":
            sticky = spec.kwargs["repeat_action_probability"]
            # Sticky actions take the place of no-op starts (Machado et al. 2018).
            return AtariProtocol(spec.kwargs["game"], sticky, noop_max=0 if match[1].startswith("ALE/") else _NOOP_MAX)
    return None
