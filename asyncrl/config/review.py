"""Resolving a run's settings so that none of those given is ignored or overruled in silence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.given import Given
from asyncrl.config.resolve import choose_settings, resolve
from asyncrl.config.sample_factory import differences
from asyncrl.config.settings import Config
from asyncrl.config.usage import EnvTraits, Unread, unread_settings
from asyncrl.core.errors import refuse

_OVERRULED = {
    "num_envs": "the factory's vector envs cannot be split",
    "num_envs_per_worker": "the factory's vector envs cannot be split",
    "batch_size": "an update of a2c, or of an a3c replica, is one rollout of all its envs",
}
_SIZES = ("rollout", "batch_size", "sequence_length", "sequence_overlap")


@dataclass(frozen=True)
class Review:
    config: Config
    given: Given
    """Without the settings that were left out, since the run does not read them."""
    unread: dict[str, Unread]
    """Every setting that the run does not read, whether it was given or not."""
    refused: dict[str, Unread]
    """The given settings that a strict review refuses."""
    notes: list[str]


def review_settings(
    given: Given,
    saved: Mapping[str, Any],
    kept: Mapping[str, Any],
    by_task: Mapping[str, Any],
    env: EnvTraits,
    hardware: Hardware,
    costs: EnvCosts,
) -> Review:
    """`saved` is a resumed run's settings, and `kept` those that still hold. What is `by_task` wins over `given`."""

    def inputs(left_out: Mapping[str, Any]) -> tuple[Any, ...]:
        restored = {name: saved[name] for name in left_out if name in saved}
        return {**given.without(left_out), **by_task}, {**kept, **restored}, env.kind, hardware, costs

    left_out: dict[str, Unread] = {}
    while True:  # leaving one setting out can leave another unread
        unread = unread_settings(choose_settings(*inputs(left_out)), env)
        ignored = {name: rule for name, rule in unread.items() if given.get(name, AUTO) is not AUTO}
        more = {name: rule for name, rule in ignored.items() if not rule.harmless and name not in left_out}
        if not more:
            break
        left_out |= more

    by_hand, refused, warned = given.by_hand(), {}, {}
    plain, anyway = defaults(Config), choose_settings(*inputs(ignored | left_out))
    for name, rule in (ignored | left_out).items():
        value = given[name]
        usual = value in (plain[name], getattr(anyway, name))
        switched_off = value is False or value is None or (rule.switch in by_hand and not by_hand[rule.switch])
        if name in by_hand and not (usual or switched_off or rule.harmless):
            refused[name] = rule
        elif name in by_hand or not usual:
            warned[name] = rule
    if given.strict:
        refuse(describe_unread(refused))

    config, used = resolve(*inputs(left_out)), given.without(left_out)
    notes = [f"Warning: {text}" for text in describe_unread(warned)]
    notes += _overruled(config, used)
    if sizes := {name: value for name, value in used.by_hand().items() if name in _SIZES}:
        notes += _resized(config, choose_settings(*inputs(left_out | sizes)), sizes)
    notes += differences(config, used.by_hand(), env.kind)
    return Review(config, used, unread | left_out, refused, notes)


def describe_unread(unread: Mapping[str, Unread], subject: str = "This run", with_fix: bool = True) -> list[str]:
    """One message for each reason."""
    flags: dict[tuple[str, str], list[str]] = {}
    for name, rule in unread.items():
        flags.setdefault((rule.reason, f" {rule.fix}" if with_fix else ""), []).append(f"--{name}")
    return [f"{subject} has no use for {_listed(own)}: {reason}.{fix}" for (reason, fix), own in flags.items()]


def _overruled(config: Config, given: Given) -> Iterator[str]:
    for name, value in given.items():
        if name not in ("env", "native_vector_env") and value not in (AUTO, None, getattr(config, name)):
            reason = _OVERRULED.get(name, "--env_kwargs sets it too" if name.startswith("atari_") else "it must fit")
            yield f"Using {name}={getattr(config, name)}, not {value}: {reason}."


def _resized(config: Config, usual: Config, sizes: Mapping[str, Any]) -> Iterator[str]:
    """The sizes that left their defaults to fit those that were given."""
    cause = _listed([f"--{name}={value}" for name, value in sizes.items()])
    for name in _SIZES:
        if name not in sizes and getattr(config, name) != getattr(usual, name):
            yield f"Using {name}={getattr(config, name)}, not the default {getattr(usual, name)}, to fit {cause}."


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
