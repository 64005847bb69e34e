"""The layers of defaults, and a dict of settings that remembers where each value came from.

Without a preset there are three layers: the base values in `settings.py`, the env family's, and the algorithm's for
that family. A preset replaces the last two. The user's values override all layers, and then the rules run.
"""

from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.common.tables import table
from asyncrl.algorithms.registry import ALGORITHMS, algorithm_spec, requested_spec
from asyncrl.config.context import EnvFamily, Settings
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.given import Given
from asyncrl.config.settings import LIMITS, Config
from asyncrl.core.errors import SettingsError, listed

ENV_FAMILY_DEFAULTS = table(
    {"policy_init_gain": 2**0.5},
    images={"pixel_mean": 64.0, "pixel_scale": 48.0, "nonlinearity": "relu", "rnn_size": 256},
    vectors={"lr_schedule": "linear_decay"},
    # Most of a frame's variance is flashes and the shade of walls. Monsters and items are faint in comparison.
    doom={"pixel_scale": 32.0, "color_gain": 4.0, "patch_mean_gain": 0.1},
    atari={"motion_gain": 6.0},
)


def default_layers(
    preset: str | None, algo: str, family: EnvFamily, use_rnn: bool | None = None, guided: bool = False
) -> dict[str, Settings]:
    """The tables that replace base values, by the name that `--dry_run` prints. Later ones win."""
    spec = algorithm_spec(algo)
    if preset not in spec.defaults:
        others = [name for name, other in ALGORITHMS.items() if preset in other.defaults]
        raise SettingsError(f"{algo} has no --preset={preset}. Leave it out, or use one of {listed(others, 'or')}.")
    layers = {} if preset else {f"default for {family} envs": ENV_FAMILY_DEFAULTS[family]}
    name = f"preset {preset}" if preset else f"default of {algo} for {family} envs"
    layers |= {f"part of {algo}": spec.defining_settings, name: spec.defaults[preset][family]}
    if use_rnn and preset in spec.rnn_defaults:
        layers[f"{name}, with use_rnn"] = spec.rnn_defaults[preset][family]
    if guided and not preset:
        layers[f"default of {algo} with the env's guidance"] = spec.guided_defaults
    return layers


def default_settings(preset: str | None, algo: str, family: EnvFamily, use_rnn: bool | None = None) -> Settings:
    """`default_layers` as one flat table."""
    return {name: x for layer in default_layers(preset, algo, family, use_rnn).values() for name, x in layer.items()}


class ResolvedSettings(dict[str, Any]):
    """Every setting, starting from the layers of defaults. Rules change them through the methods below.

    `given` has the user's values. `fixed` adds those `kept` from a resumed run, and those the env implies (`from_env`).
    An env that is `guided` gets the algorithm's defaults for that, unless `reward_info` is fixed to be empty.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        family: EnvFamily,
        kept: Mapping[str, Any] = {},
        from_env: Mapping[str, Any] = {},
        guided: bool = False,
    ) -> None:
        super().__init__(defaults(Config))
        self.sources = dict.fromkeys(self, "base default")
        self.given = {name: value for name, value in given.items() if value is not AUTO}
        self.explicit = Given.of(given).explicit()
        """`given`, without what only comes from another run's config.json."""
        self.fixed = {name: value for name, value in {**kept, **given, **from_env}.items() if value is not AUTO}
        self.family, self.spec = family, requested_spec(self.fixed)
        guided = guided and self.fixed.get("reward_info") != ()
        layers = default_layers(self.fixed.get("preset"), self.spec.name, family, self.fixed.get("use_rnn"), guided)
        self.table_defaults = dict(self) | {name: x for layer in layers.values() for name, x in layer.items()}
        """The defaults, before the user's values and the rules."""
        layers |= {"resume": {name: x for name, x in kept.items() if name not in given}, "flag": self.given}
        for source, layer in layers.items():
            for name, value in layer.items():
                if value is not AUTO:
                    self[name], self.sources[name] = value, source
        self.force("the env decides it", **from_env)

        if any(self.fixed.get(limit) is not None for limit in LIMITS):
            self.set_unless_fixed("another limit is set", train_for_steps=None)
        if "learning_rate" in self.fixed and isinstance(self["lr_schedule"], tuple):
            self.set_unless_fixed("learning_rate is set", lr_schedule="constant")
        if self["lr_schedule"] == "linear_decay" and not has_horizon(self):
            self.set_unless_fixed("no limit to decay towards", lr_schedule="constant")

    def force(self, rule: str, /, **values: Any) -> None:
        """Set values, even those that the user fixed."""
        for name, value in values.items():
            if self[name] != value:
                self[name], self.sources[name] = value, f"rule: {rule}"

    def set_unless_fixed(self, rule: str, /, **values: Any) -> None:
        """Set the values that the user has not fixed."""
        self.force(rule, **{name: value for name, value in values.items() if name not in self.fixed})

    def set_if_auto(self, rule: str, /, **values: Any) -> None:
        """Set the values that are still AUTO."""
        self.force(rule, **{name: value for name, value in values.items() if self[name] is AUTO})


def has_horizon(settings: Mapping[str, Any]) -> bool:
    """Whether the run has a limit against which a schedule can measure its progress."""
    return any(settings[limit] for limit in LIMITS if limit != "stop_at_score")
