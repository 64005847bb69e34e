"""An env's spaces as the pipeline sees them: flat observation leaves and one float32 action vector."""

import math
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from asyncrl.core.errors import SettingsError, nearest

MASK = "action_mask"
_MIN_IMAGE_SIDE = 16
_MIN_GRID_SIDE, _MAX_GRID_SIDE, _MAX_CODES = 3, 32, 256


class BadValue(ValueError):
    """An env gave a value that its spaces do not allow."""


@dataclass(frozen=True)
class Grid:
    """A small grid, whose values lie in the order [planes, height, width, channels / planes]."""

    planes: int
    height: int
    width: int
    channels: int
    codes: range
    """The integers that a cell may hold. Empty if it holds 0 or 1, or a float."""


@dataclass(frozen=True)
class Leaf:
    """One array inside a possibly nested space. `name` is the expression that indexes it, such as obs['screen']."""

    name: str
    path: tuple[str | int, ...]
    space: Space[Any]
    float64: bool = False
    """Whether to store a vector as float64 if float32 would round its values."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(side) for side in self.space.shape or ())

    @cached_property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each element can take. Empty for a Box."""
        if isinstance(self.space, Discrete):
            return (int(self.space.n),)
        if isinstance(self.space, MultiDiscrete):
            return tuple(self.space.nvec.ravel().tolist())
        return (2,) * self.size if isinstance(self.space, MultiBinary) else ()

    @cached_property
    def start(self) -> np.ndarray:
        return np.asarray(getattr(self.space, "start", 0), dtype=np.int64)

    @cached_property
    def dtype(self) -> str:
        """How the leaf is stored as an observation."""
        if self.choices:
            return "int64"
        if self.space.dtype == np.uint8:
            return "uint8"
        rounds = not np.can_cast(np.dtype(self.space.dtype), np.float32)
        return "float64" if self.float64 and rounds and not self.is_image else "float32"

    @cached_property
    def channels_first(self) -> bool:
        return len(self.shape) >= 3 and self.shape[-3] < self.shape[-1]

    @cached_property
    def sides(self) -> tuple[int, ...]:
        """The height and width of an image. With four axes, the first is a stack of frames."""
        return self.shape[-2:] if self.channels_first or len(self.shape) < 3 else self.shape[-3:-1]

    @cached_property
    def is_image(self) -> bool:
        image_like = len(self.shape) in (3, 4) or (len(self.shape) == 2 and self.space.dtype == np.uint8)
        return not self.choices and image_like and min(self.sides) >= _MIN_IMAGE_SIDE

    @cached_property
    def grid(self) -> Grid | None:
        """The layout, if this is too small for an image and holds codes, flags, or channels of floats from -1 to 1."""
        shape = self.shape
        if self.is_image or len(shape) not in (2, 3, 4):
            return None
        if isinstance(self.space, Box):
            low, high = float(self.space.low.min()), float(self.space.high.max())
        else:
            low, high = int(self.start.min()), int((self.start + np.reshape(self.choices, shape)).max()) - 1
        floats = np.issubdtype(np.dtype(self.space.dtype), np.floating)
        if (len(shape) == 2 or low < -1 or high > 1) if floats else high - low >= _MAX_CODES:
            return None
        # Two equal axes are the sides, even if there are more channels than that, as in chess.
        planar = len(shape) == 2 or (shape[-3] != shape[-2] and (shape[-2] == shape[-1] or self.channels_first))
        *stack, height, width = shape if planar else shape[:-1]
        if min(height, width) < _MIN_GRID_SIDE or max(height, width) > _MAX_GRID_SIDE:
            return None
        codes = range(0) if floats or (low >= 0 and high <= 1) else range(int(low), int(high) + 1)
        return Grid(math.prod(stack), height, width, self.size // (height * width), codes)

    def find(self, obs: Any) -> Any:
        """This leaf's part of an observation."""
        try:
            for key in self.path:
                obs = obs[key]
        except (KeyError, IndexError, TypeError):
            raise BadValue(f"{self.name} is missing from the observation") from None
        return obs

    def is_in(self, obs: Any) -> bool:
        try:
            self.find(obs)
        except BadValue:
            return False
        return True

    def pick(self, obs: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Extract this leaf from an observation, or from a batch of them, and check its shape and dtype."""
        value = np.asarray(self.find(obs))
        if value.shape != batch + self.shape:
            raise BadValue(f"{self.name} has shape {value.shape}, but its space has shape {batch + self.shape}")
        if value.dtype.kind not in ("biu" if self.dtype == "uint8" else "biuf"):
            raise BadValue(f"{self.name} has dtype {value.dtype}, but its space has dtype {self.space.dtype}")
        if self.dtype in ("uint8", "int64") and value.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                changed = value[value.astype(self.dtype) != value]
            if changed.size:
                raise BadValue(f"{self.name} holds {changed[0]}, which is outside its space, {self.space}")
        return value


class Spaces:
    """An env's observation and action spaces, and whether it masks actions.

    The action vector holds the index chosen by every categorical head, then every Box element before it is
    scaled and clipped. A mask has one entry for each choice of each head, in order.
    If `stacked`, the observation is one array of frames, which each step shifts by one along its first axis.
    With `float64`, rewards and vectors keep that precision until their mean is subtracted, so an offset loses nothing.
    `centered` is passed to each Box action's `Bounds`. `info_shapes` has the entries of `info` that extensions read.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        masked: bool = False,
        stacked: bool = False,
        float64: bool = False,
        centered: bool = True,
        info_shapes: Mapping[str, tuple[int, ...]] = {},
    ) -> None:
        self.info_shapes = info_shapes
        self.observation_space = observation_space
        self.action_space = action_space
        self.masked, self.stacked, self.float64, self.centered = masked, stacked, float64, centered
        self.reward_dtype = "float64" if float64 else "float32"
        self.obs_leaves = [replace(leaf, float64=float64) for leaf in _leaves(observation_space, "obs", ())]
        self.action_leaves = sorted(_leaves(action_space, "action", ()), key=lambda leaf: not leaf.choices)
        self.action_choices = tuple(n for leaf in self.action_leaves for n in leaf.choices)
        self.action_size = sum(leaf.size for leaf in self.action_leaves)
        self.continuous_size = self.action_size - len(self.action_choices)
        self.bounds = {x.path: Bounds(x.space, centered) for x in self.action_leaves if isinstance(x.space, Box)}
        self._first_choices = np.cumsum((0, *self.action_choices[:-1]))

    def encoded(self, float64: bool, centered: bool, info_shapes: Mapping[str, tuple[int, ...]] = {}) -> "Spaces":
        spaces = self.observation_space, self.action_space
        return Spaces(*spaces, self.masked, self.stacked, float64, centered, info_shapes)

    def for_actor(self, critic_keys: tuple[str, ...]) -> "Spaces":
        """These spaces without the entries of the observation that only the critic sees."""
        if not critic_keys:
            return self
        space = self.observation_space
        if MASK in critic_keys and self.masked:
            raise SettingsError(f"--critic_obs_keys: the actor needs the {MASK}. Leave it out.")
        for key in dict.fromkeys(critic_keys):
            space = _without_key(space, key, "obs")
        if not isinstance(space, Dict) or not space.keys() - {MASK}:
            raise SettingsError("--critic_obs_keys leaves the actor nothing to see. Name only the privileged entries.")
        return Spaces(space, self.action_space, self.masked, False, self.float64, self.centered)

    @property
    def has_images(self) -> bool:
        return any(leaf.is_image for leaf in self.obs_leaves)

    def nest(self, leaves: list[Any]) -> Any:
        """Nest one value per observation leaf in dicts and tuples, like the observation space."""
        by_path = {leaf.path: [x] for leaf, x in zip(self.obs_leaves, leaves, strict=True)}
        return _assemble(self.observation_space, (), by_path)[0]

    def nest_actions(self, leaves: list[Any]) -> Any:
        """Nest one value per action leaf, like the action space."""
        by_path = {leaf.path: [x] for leaf, x in zip(self.action_leaves, leaves, strict=True)}
        return _assemble(self.action_space, (), by_path)[0]

    def find_mask(self, obs: Any, info: Mapping[str, Any]) -> Any:
        """The action mask that came with an observation, or None."""
        if not self.action_choices:
            return None
        return obs[MASK] if isinstance(obs, Mapping) and MASK in obs else info.get(MASK)

    def read_mask(self, mask: Any) -> np.ndarray:
        """Convert a mask, which may be one array per head, to one flat bool array.

        If one head has no legal choice and another can act, the first is allowed only choice 0, and so has no loss.
        """
        if mask is None:
            raise BadValue(f"{MASK} is missing, though the first observation had one")
        head_masks = mask if isinstance(mask, tuple | list) else [mask]
        flat = np.concatenate([np.ravel(head_mask) for head_mask in head_masks])
        if flat.dtype != bool and not (flat.dtype.kind in "iuf" and (flat >= 0).all()):
            raise BadValue(f"{MASK} must hold 1 for a legal choice and 0 for an illegal one, and is {flat}")
        flat = flat.astype(bool)
        if flat.size != sum(self.action_choices):
            raise BadValue(f"{MASK} has {flat.size} entries, but there are {sum(self.action_choices)} choices")
        if self.action_size > 1 and (self.continuous_size or flat.any()):
            flat[self._first_choices] |= ~np.logical_or.reduceat(flat, self._first_choices)
        return flat

    def read_final_mask(self, mask: Any) -> np.ndarray | bool:
        """A final observation's mask, which restricts a Q target's bootstrap. True if missing or all illegal."""
        try:
            flat = self.read_mask(mask)
        except BadValue:
            return True
        return flat if flat.any() else True

    def write_obs(self, obs: Any, out: MutableMapping[str, np.ndarray], index: int) -> None:
        """Copy an observation into `out[leaf name][index]`."""
        for leaf in self.obs_leaves:
            out[leaf.name][index] = leaf.pick(obs)

    def write_info(self, info: Mapping[str, Any], out: MutableMapping[str, np.ndarray], index: int) -> None:
        """Copy the entries of `info_shapes` into `out["info/KEY"][index]`."""
        for key, shape in self.info_shapes.items():
            if key not in info or np.shape(info[key]) != shape or not np.isfinite(info[key]).all():
                raise BadValue(
                    f"info[{key!r}] must be finite and have the shape {shape}, as it had after the first reset"
                )
            out[f"info/{key}"][index] = info[key]

    def write_batch(self, obs: Any, out: MutableMapping[str, np.ndarray], span: slice) -> None:
        """Copy a vector env's observations into `out[leaf name][span]`."""
        for leaf in self.obs_leaves:
            out[leaf.name][span] = leaf.pick(obs, (span.stop - span.start,))

    def invalid_observations(self, timestep: Mapping[str, np.ndarray]) -> dict[int, str]:
        """What is wrong with each unusable observation in a batch, by index."""
        problems: dict[int, str] = {}
        for leaf in self.obs_leaves:
            values = timestep[leaf.name]
            if leaf.choices:
                index = (values - leaf.start).reshape(len(values), -1)
                good, problem = (index >= 0) & (index < leaf.choices), "is outside its space"
            elif leaf.dtype != "uint8":
                good, problem = np.isfinite(values), "holds NaN or infinity"
            else:
                continue
            if not good.all():
                bad = np.flatnonzero(~good.reshape(len(values), -1).all(axis=1))
                problems |= {int(i): f"{leaf.name} {problem}" for i in bad}
        if MASK in timestep:
            no_legal_action = np.flatnonzero(~timestep[MASK].any(axis=1))
            problems |= {int(i): f"{MASK} allows no action" for i in no_legal_action}
        return problems

    def decode_actions(self, actions: np.ndarray) -> list[Any]:
        """[B, action_size] to B actions in the env's action space."""
        by_path = {
            leaf.path: x.tolist() if isinstance(leaf.space, Discrete) else [x[i, ...] for i in range(len(x))]
            for leaf, x in self._decode_leaves(actions)
        }
        return _assemble(self.action_space, (), by_path)

    def decode_batch(self, actions: np.ndarray) -> Any:
        """[B, action_size] to what a vector env of B takes."""
        return self.nest_actions([x for _, x in self._decode_leaves(actions)])

    def random_actions(self, random: np.random.Generator, count: int, masks: np.ndarray | None = None) -> np.ndarray:
        """[count, action_size] of legal actions."""
        scores = random.random((count, sum(self.action_choices))) + (0 if masks is None else masks)
        heads = np.split(scores, np.cumsum(self.action_choices, dtype=int), axis=1)[:-1]
        boxes = random.uniform(-1, 1, (count, self.continuous_size))
        return np.column_stack([*(head.argmax(axis=1) for head in heads), boxes]).astype(np.float32)

    def random_action(self, random: np.random.Generator, obs: Any, info: Mapping[str, Any]) -> Any:
        """A random action that is legal for `obs`, in the env's action space."""
        mask = self.read_mask(self.find_mask(obs, info))[None] if self.masked else None
        return self.decode_actions(self.random_actions(random, 1, mask))[0]

    def _decode_leaves(self, actions: np.ndarray) -> Iterator[tuple[Leaf, np.ndarray]]:
        offset = 0
        for leaf in self.action_leaves:
            values = actions[:, offset : offset + leaf.size].reshape(len(actions), *leaf.shape)
            offset += leaf.size
            values = values.astype(np.int64) + leaf.start if leaf.choices else self.bounds[leaf.path].fit(values)
            yield leaf, values.astype(leaf.space.dtype, copy=False)

    def describe(self) -> dict[str, Any]:
        """Plain values from which `from_description` rebuilds these spaces."""
        return {
            "observation": _describe(self.observation_space),
            "action": _describe(self.action_space),
            "masked": self.masked,
            "float64": self.float64,
            "centered": self.centered,
        }

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Spaces":
        options = {name: description[name] for name in ("masked", "float64", "centered")}
        return cls(_rebuild(description["observation"]), _rebuild(description["action"]), **options)

    def mismatch(self, trained: "Spaces") -> str | None:
        """Why a policy trained on `trained` cannot act here, or None if it can."""
        layout, trained_layout = (
            [(x.name, x.shape, x.dtype == "uint8", x.choices) for x in s.obs_leaves] for s in (self, trained)
        )
        if layout != trained_layout:
            return f"it observes {self.observation_space}, and the policy was trained on {trained.observation_space}"
        if _describe(self.action_space) != _describe(trained.action_space):
            return f"its actions are {self.action_space}, and the policy was trained on {trained.action_space}"
        return None


class Bounds:
    """Maps [-1, 1] onto each bounded element of a Box. An unbounded element is not scaled.

    If `centered`, an element with a single bound is shifted just enough that [-1, 1] lies within that bound.
    """

    _UNBOUNDED = 1e30  # envs often write "no bound" as the largest float

    def __init__(self, box: Box, centered: bool = True) -> None:
        self.low, self.high = box.low.astype(np.float64), box.high.astype(np.float64)
        self.bounded = bounded = (self.low > -self._UNBOUNDED) & (self.high < self._UNBOUNDED)
        low, high = np.where(bounded, self.low, -1.0), np.where(bounded, self.high, 1.0)
        self.middle, self.radius = (high + low) / 2, (high - low) / 2
        if centered:
            self.middle = np.where(bounded, self.middle, np.clip(0, self.low + 1, self.high - 1))
        self.is_integer = not np.issubdtype(box.low.dtype, np.floating)

    def fit(self, values: np.ndarray) -> np.ndarray:
        values = np.minimum(np.maximum(self.middle + self.radius * values, self.low), self.high)
        return np.rint(values) if self.is_integer else values


def _leaves(space: Space[Any], name: str, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, Dict | Tuple) and len(space):
        for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from _leaves(child, f"{name}[{key!r}]", (*path, key))
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary) and 0 not in (space.shape or ()):
        yield Leaf(name, path, space)
    else:
        hint = " Or leave it out with --obs_keys." if name.startswith("obs['") else ""
        raise SettingsError(
            f"{name} has the space {space}, which is not supported. Wrap the env so that it uses Box, Discrete, "
            f"MultiDiscrete or MultiBinary, alone or inside Dict and Tuple, none of them empty.{hint}"
        )


def _without_key(space: Space[Any], key: str, name: str) -> Dict:
    if not isinstance(space, Dict):
        raise SettingsError(f"--critic_obs_keys names entries of a Dict, and {name} is {space}. Leave {key!r} out.")
    outer, _, inner = (key, "", "") if key in space.spaces else key.partition(".")
    if outer not in space.spaces:
        known = [str(entry) for entry in space.spaces]
        raise SettingsError(f"--critic_obs_keys: {name} has no {outer!r}.{nearest(outer, known)} It has {known}.")
    rest = _without_key(space[outer], inner, f"{name}[{outer!r}]") if inner else Dict()
    return Dict([(entry, rest if entry == outer else x) for entry, x in space.items() if entry != outer or len(rest)])


def _assemble(space: Space[Any], path: tuple[str | int, ...], by_path: Mapping[Any, list[Any]]) -> list[Any]:
    if isinstance(space, Dict):
        children = [_assemble(child, (*path, key), by_path) for key, child in space.items()]
        return [dict(zip(space.keys(), values, strict=True)) for values in zip(*children, strict=True)]
    if isinstance(space, Tuple):
        return list(zip(*(_assemble(child, (*path, i), by_path) for i, child in enumerate(space)), strict=True))
    return by_path[path]


def _describe(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "items": [[key, _describe(child)] for key, child in space.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "items": [_describe(child) for child in space]}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    shape, dtype = [int(side) for side in space.shape or ()], str(space.dtype)
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    if isinstance(space, Box):
        low, high = (b.flat[0].item() if (b == b.flat[0]).all() else b.tolist() for b in (space.low, space.high))
        return {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}
    assert isinstance(space, MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def _rebuild(d: Mapping[str, Any]) -> Space[Any]:
    match d["type"]:
        case "Dict":
            return Dict([(key, _rebuild(child)) for key, child in d["items"]])
        case "Tuple":
            return Tuple([_rebuild(child) for child in d["items"]])
        case "Discrete":
            return Discrete(d["n"], start=d["start"])
        case "MultiDiscrete":
            return MultiDiscrete(d["nvec"], dtype=d["dtype"], start=d["start"])
        case "Box":
            low, high = (np.full(d["shape"], d[side], dtype=d["dtype"]) for side in ("low", "high"))
            return Box(low, high, dtype=d["dtype"])
        case _:
            return MultiBinary(d["n"])
