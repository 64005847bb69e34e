"""The declaration of an algorithm. Code elsewhere asks the spec, and never tests an algorithm's name."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from asyncrl.config.context import EnvFamily, Settings
from asyncrl.config.fields import settings_of
from asyncrl.ops.q_targets import QTarget

if TYPE_CHECKING:
    from asyncrl.config.defaults import ResolvedSettings
    from asyncrl.config.settings import Config

DefaultsByFamily = Mapping[EnvFamily, Settings]
DefaultsByPreset = Mapping[str | None, DefaultsByFamily]
"""By preset. The key None has the defaults of a run without a preset."""


class Unused(NamedTuple):
    """Why an algorithm does not read a setting that its relatives read, and what the user can do."""

    reason: str
    fix: str = "Leave that out."


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    name: str
    help: str
    implementation: str
    """The import path, `module:Class`, of its `AlgorithmImplementation`."""
    objective: Literal["actor_critic", "q_learning", "soft_actor_critic", "custom"]
    data_source: Literal["circular_buffer", "epochs", "replay"]
    training_mode: Literal["asynchronous", "synchronous", "hogwild"]
    """An asynchronous algorithm also runs synchronously, with `async_rl` off. The other two have no choice."""
    alternative: str | None = None
    """The relative to suggest to a user who asks for the other value of `async_rl`."""
    continuous_actions: bool = True
    discrete_actions: bool = True
    """Which kinds of action it takes."""

    settings: frozenset[str]
    """The settings that it reads, among those that not every algorithm reads."""
    own_settings: type | None = None
    """A dataclass of new settings, which become flags and fields of `Config`."""
    unused: Mapping[str, Unused] = field(default_factory=dict)
    """Exceptions to `settings`."""
    unused_when: Callable[[Any], Mapping[str, Unused]] = lambda config: {}
    """From a `Config`, the exceptions that depend on the values of its own settings."""

    defining_settings: Settings = field(default_factory=dict)
    """The values that define this algorithm. They apply under every preset, unless `defaults` has others."""
    defaults: DefaultsByPreset
    rnn_defaults: DefaultsByPreset = field(default_factory=dict)
    """What changes in `defaults` when the user gives `use_rnn`."""
    guided_defaults: Settings = field(default_factory=dict)
    """What changes in `defaults` on Doom's battle maps, whose labels and bonuses it then learns from."""

    target_network: bool = False
    q_target: QTarget = field(default_factory=QTarget)
    """For a Q learner with a replay."""
    noise_replaces_epsilon: bool = True
    """Whether epsilon defaults to 0 with `noisy`."""

    def derive(self, **changes: Any) -> Self:
        """Another algorithm, which differs in `changes`. Each replaces a field, but `unused` adds."""
        changes["unused"] = {**self.unused, **changes.get("unused", {})}
        return dataclasses.replace(self, **changes)

    @property
    def settings_read(self) -> frozenset[str]:
        return self.settings.union(settings_of(self.own_settings) if self.own_settings else ()).difference(self.unused)

    @property
    def is_q_learner(self) -> bool:
        return self.objective == "q_learning"

    @property
    def learns_action_values(self) -> bool:
        return self.objective in ("q_learning", "soft_actor_critic")

    @property
    def uses_replay(self) -> bool:
        return self.data_source == "replay"

    @property
    def hogwild(self) -> bool:
        return self.training_mode == "hogwild"

    @property
    def batch_is_one_rollout(self) -> bool:
        """Whether an update trains on one rollout of all the learner's envs, so that `batch_size` is not a choice."""
        return self.data_source == "circular_buffer" and self.training_mode != "asynchronous"

    @property
    def batch_is_multiple_of_rollout(self) -> bool:
        """Whether a batch is a free choice of how many whole trajectories."""
        return self.data_source == "circular_buffer" and self.training_mode == "asynchronous"

    # A subclass in the algorithm's own file overrides the methods below where it has rules of its own.

    def has_target_network(self, config: "Config") -> bool:
        return self.target_network

    def label(self, config: "Config") -> str:
        """The algorithm's name as start-up prints it."""
        return self.name

    def apply_rules(self, settings: "ResolvedSettings") -> None:
        """Choose the settings that follow from others. The rules that all algorithms share run afterwards."""

    def notes(self, config: "Config", given: Mapping[str, Any]) -> Iterable[str]:
        """What to tell the user at start-up. `given` has the settings that they wrote."""
        return ()
