"""Resolves a run's settings so that none of the given ones is silently ignored or overridden."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.config.defaults import ResolvedSettings
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.given import Given
from asyncrl.config.resolve import apply_rules, choose_grid_network, validated_config
from asyncrl.config.sample_factory import differences
from asyncrl.config.settings import Config
from asyncrl.config.unused_settings import EnvTraits, UnusedRule, unused_settings
from asyncrl.core.errors import listed, refuse

_SIZES = ("rollout", "batch_size", "sequence_length", "sequence_overlap")


@dataclass(frozen=True)
class Review:
    config: Config
    sources: dict[str, str]
    """Where each setting's value came from."""
    given: Given
    """The user's settings, without those that were dropped as unused."""
    repeated_defaults: frozenset[str]
    """The automatic settings of a given config.json that have their default values. They stay automatic."""
    unused: dict[str, UnusedRule]
    """Every setting that the run does not use, whether it was given or not."""
    refused: dict[str, UnusedRule]
    """The given but unused settings that are errors if `Given.strict` is set."""
    notes: list[str]
    """Warnings and notes to print at start-up."""


def review_settings(
    given: Given,
    saved: Mapping[str, Any],
    kept: Mapping[str, Any],
    from_env: Mapping[str, Any],
    env: EnvTraits,
    hardware: Hardware,
    costs: EnvCosts,
) -> Review:
    """`saved` is a resumed run's settings, and `kept` those that still apply. `from_env` overrides `given`."""

    def resolve_without(dropped: Mapping[str, Any]) -> ResolvedSettings:
        restored = {name: saved[name] for name in dropped if name in saved}
        settings = ResolvedSettings(given.without(dropped), env.family, {**kept, **restored}, from_env, env.guided)
        if any(leaf.grid for leaf in env.leaves):
            choose_grid_network(settings)
        return apply_rules(settings, hardware, costs)

    dropped: dict[str, UnusedRule] = {}
    while True:  # dropping one setting can make another unused
        settings = resolve_without(dropped)
        unused = unused_settings(Config(**settings), env)
        ignored = {name: rule for name, rule in unused.items() if given.get(name, AUTO) is not AUTO}
        newly_unused = {name: rule for name, rule in ignored.items() if not rule.harmless and name not in dropped}
        if not newly_unused:
            break
        dropped |= newly_unused

    explicit, refused, warned = given.explicit(), {}, {}
    base, without_unused = defaults(Config), resolve_without(ignored | dropped)
    for name, rule in (ignored | dropped).items():
        value = given[name]
        usual = value in (base[name], without_unused[name])
        switched_off = value is False or value is None or (rule.switch in explicit and not explicit[rule.switch])
        if name in explicit and not (usual or switched_off or rule.harmless):
            refused[name] = rule
        elif name in explicit or not usual:
            warned[name] = rule
    if given.strict:
        refuse(describe_unused(refused))

    config, used = validated_config(settings, costs), given.without(dropped)
    notes = [f"Warning: {text}" for text in describe_unused(warned)]
    notes += _override_notes(config, used, from_env if costs.on_device else {})
    if sizes := {name: value for name, value in used.explicit().items() if name in _SIZES}:
        notes += _resize_notes(settings, resolve_without(dropped | sizes), sizes)
    notes += differences(config, used.explicit(), env.family)
    notes += config.spec.notes(config, used.explicit())
    sources = settings.sources | {"env": "flag" if "env" in used else "resume"}  # a rule may have respelt the name
    sources |= {name: "file" for name in used.from_file if sources.get(name) == "flag"}
    repeated = frozenset(name for name in used.was_auto if settings[name] == settings.table_defaults[name])
    return Review(config, sources, used, repeated, unused | dropped, refused, notes)


def describe_unused(unused: Mapping[str, UnusedRule], subject: str = "This run", with_fix: bool = True) -> list[str]:
    """One message for each distinct reason."""
    flags: dict[tuple[str, str], list[str]] = {}
    for name, rule in unused.items():
        flags.setdefault((rule.reason, f" {rule.fix}" if with_fix else ""), []).append(f"--{name}")
    return [f"{subject} has no use for {listed(names)}: {reason}.{fix}" for (reason, fix), names in flags.items()]


def _override_notes(config: Config, given: Given, from_tensor_env: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if name in ("env", "native_vector_env") or value in (AUTO, None, getattr(config, name)):
            continue
        if name in ("num_envs", "device") and from_tensor_env:
            reason = f"that is the tensor env's. A factory gets --{name} if it has a parameter of that name"
        elif name in from_tensor_env:
            reason = "a tensor env runs in the learner's process"
        elif name in ("num_envs", "num_envs_per_worker"):
            reason = "the factory's vector envs cannot be split"
        elif name == "batch_size":
            reason = f"an update of {config.algo} is one rollout of all its learner's envs"
        elif name.startswith("atari_"):
            reason = "--env_kwargs sets it too"
        else:
            reason = "the other settings require it"
        yield f"Using {name}={getattr(config, name)}, not {value}: {reason}."


def _resize_notes(settings: Mapping[str, Any], usual: Mapping[str, Any], sizes: Mapping[str, Any]) -> Iterator[str]:
    """A note for each size that was changed from its default to fit the given sizes."""
    cause = listed([f"--{name}={value}" for name, value in sizes.items()])
    for name in _SIZES:
        if name not in sizes and settings[name] != usual[name]:
            yield f"Using {name}={settings[name]}, not the default {usual[name]}, to fit {cause}."
