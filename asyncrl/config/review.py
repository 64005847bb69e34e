"""Resolves a run's settings so that none of the given ones is silently ignored or overruled."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.config.defaults import ResolvedSettings
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.given import Given
from asyncrl.config.resolve import apply_rules, checked
from asyncrl.config.sample_factory import differences
from asyncrl.config.settings import Config
from asyncrl.config.usage import EnvTraits, Unread, unread_settings
from asyncrl.core.errors import listed, refuse

_SIZES = ("rollout", "batch_size", "sequence_length", "sequence_overlap")


@dataclass(frozen=True)
class Review:
    config: Config
    sources: dict[str, str]
    """Where each setting's value came from."""
    given: Given
    """Without the settings that were left out because the run does not read them."""
    unread: dict[str, Unread]
    """Every setting that the run does not read, whether it was given or not."""
    refused: dict[str, Unread]
    """The given settings that a strict review refuses."""
    notes: list[str]
    """What the user should know about the result."""


def review_settings(
    given: Given,
    saved: Mapping[str, Any],
    kept: Mapping[str, Any],
    from_env: Mapping[str, Any],
    env: EnvTraits,
    hardware: Hardware,
    costs: EnvCosts,
) -> Review:
    """`saved` is a resumed run's settings, and `kept` those that still hold. `from_env` wins over `given`."""

    def resolve_without(left_out: Mapping[str, Any]) -> ResolvedSettings:
        restored = {name: saved[name] for name in left_out if name in saved}
        settings = ResolvedSettings(given.without(left_out), env.family, {**kept, **restored}, from_env)
        return apply_rules(settings, hardware, costs)

    left_out: dict[str, Unread] = {}
    while True:  # leaving one setting out can leave another unread
        settings = resolve_without(left_out)
        unread = unread_settings(Config(**settings), env)
        ignored = {name: rule for name, rule in unread.items() if given.get(name, AUTO) is not AUTO}
        more = {name: rule for name, rule in ignored.items() if not rule.harmless and name not in left_out}
        if not more:
            break
        left_out |= more

    explicit, refused, warned = given.explicit(), {}, {}
    base, anyway = defaults(Config), resolve_without(ignored | left_out)
    for name, rule in (ignored | left_out).items():
        value = given[name]
        usual = value in (base[name], anyway[name])
        switched_off = value is False or value is None or (rule.switch in explicit and not explicit[rule.switch])
        if name in explicit and not (usual or switched_off or rule.harmless):
            refused[name] = rule
        elif name in explicit or not usual:
            warned[name] = rule
    if given.strict:
        refuse(describe_unread(refused))

    config, used = checked(settings, costs), given.without(left_out)
    notes = [f"Warning: {text}" for text in describe_unread(warned)]
    notes += _overruled(config, used)
    if sizes := {name: value for name, value in used.explicit().items() if name in _SIZES}:
        notes += _resized(settings, resolve_without(left_out | sizes), sizes)
    notes += differences(config, used.explicit(), env.family)
    notes += config.spec.notes(config, used.explicit())
    sources = settings.sources | {"env": "flag" if "env" in used else "resume"}  # its name may have been respelt
    sources |= {name: "file" for name in used.from_file if sources.get(name) == "flag"}
    return Review(config, sources, used, unread | left_out, refused, notes)


def describe_unread(unread: Mapping[str, Unread], subject: str = "This run", with_fix: bool = True) -> list[str]:
    """One message for each reason."""
    flags: dict[tuple[str, str], list[str]] = {}
    for name, rule in unread.items():
        flags.setdefault((rule.reason, f" {rule.fix}" if with_fix else ""), []).append(f"--{name}")
    return [f"{subject} has no use for {listed(names)}: {reason}.{fix}" for (reason, fix), names in flags.items()]


def _overruled(config: Config, given: Given) -> Iterator[str]:
    for name, value in given.items():
        if name in ("env", "native_vector_env") or value in (AUTO, None, getattr(config, name)):
            continue
        if name in ("num_envs", "num_envs_per_worker"):
            reason = "the factory's vector envs cannot be split"
        elif name == "batch_size":
            reason = f"an update of {config.algo} is one rollout of all its learner's envs"
        elif name.startswith("atari_"):
            reason = "--env_kwargs sets it too"
        else:
            reason = "the other settings require it"
        yield f"Using {name}={getattr(config, name)}, not {value}: {reason}."


def _resized(settings: Mapping[str, Any], usual: Mapping[str, Any], sizes: Mapping[str, Any]) -> Iterator[str]:
    """The sizes that left their defaults to fit the given ones."""
    cause = listed([f"--{name}={value}" for name, value in sizes.items()])
    for name in _SIZES:
        if name not in sizes and settings[name] != usual[name]:
            yield f"Using {name}={settings[name]}, not the default {usual[name]}, to fit {cause}."
