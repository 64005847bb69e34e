"""The settings that make learning independent of the units of an env's pixels, rewards and actions."""

from collections.abc import Mapping
from typing import Any

from asyncrl.config.context import EnvFamily, Settings
from asyncrl.config.presets import preset_settings
from asyncrl.config.q_settings import Q_ALGORITHMS, REPLAY_ALGORITHMS

# Rescaled, the atoms lie close together near 0 and still reach far.
_WIDE_SUPPORT: Settings = {"value_rescaling": True, "v_min": -400.0, "v_max": 400.0}


def choose_units(s: Settings, fixed: Mapping[str, Any], kind: EnvFamily) -> None:
    """Adapt to the env's units, unless they are known or the user has stated them. `fixed` is what the user chose."""
    usual = preset_settings(s["preset"], s["algo"], kind, s["use_rnn"])
    usual = {"pixel_mean": 0.0, "pixel_scale": 255.0} | usual
    chosen: Settings = {"center_one_sided_actions": True}
    if kind == "pixels" and s["preset"] != "benchmark":  # Doom's and Atari's are known to span 0 to 255
        chosen["stretch_pixels"] = all(s[name] == usual[name] for name in ("pixel_mean", "pixel_scale"))
    clipped = kind == "atari" and s["atari_clip_rewards"] is not False
    stated = s["reward_scale"] != 1 or bool(fixed.keys() & {"v_min", "v_max"})
    reads_rewards = s["algo"] in Q_ALGORITHMS or s["use_prev_action_reward"]
    chosen["normalize_rewards"] = reads_rewards and not (s["preset"] or clipped or stated)
    if s["algo"] in REPLAY_ALGORITHMS and not (s["preset"] or clipped):
        chosen |= _WIDE_SUPPORT
    s.update({name: value for name, value in chosen.items() if name not in fixed})
