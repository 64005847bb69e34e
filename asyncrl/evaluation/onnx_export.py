"""A policy as an ONNX graph, from the env's own observations to its greedy actions."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.core.spaces import MASK, Leaf, Spaces
from asyncrl.core.trajectory import ENV, STATE
from asyncrl.learners.base import make_algorithm
from asyncrl.models.encoders import actor_spaces
from asyncrl.models.normalizer import Normalizer
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.record import recorded_settings
from asyncrl.system.files import replacing
from asyncrl.system.torch_defaults import float32_default

_EXAMPLE_BATCH_SIZE = 3
_MAX_FLOAT32_OFFSET = 1e4  # in standard deviations: float32 then rounds by a thousandth of one


class _Graph(nn.Module):
    """The module that is exported.

    `state` is the core's state, followed with `use_prev_action_reward` by the previous action and a flag that is 1
    after the first step. So a state of zeros starts an episode. A critic with observations of its own is left out.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.config = c = Config(**recorded_settings(checkpoint["config"]))
        self.algorithm = make_algorithm(c, Spaces.from_description(checkpoint["spaces"]))
        self.spaces = spaces = actor_spaces(self.algorithm.spaces, c)
        self.model = self.algorithm.empty_model().place("cpu", "fp32", trainable=False)
        self.model.load_state_dict(checkpoint["model"])
        self.eval()
        self.actor_only = bool(self.model.inputs.critic_only_leaves)
        core_size = self.model.state_sizes[0] if self.actor_only else self.model.state_size
        self.state_sizes = [core_size, *((spaces.action_size, 1) if c.use_prev_action_reward else ())]
        self.outputs = [_name("action", leaf) for leaf in spaces.action_leaves]
        self.has_value = self.algorithm.has_value(self.model) and not self.actor_only
        if self.has_value:
            self.outputs.append("value")
        if sum(self.state_sizes):
            self.outputs.append("next_state")

    def example(self, count: int) -> dict[str, Tensor]:
        spaces = self.spaces
        arrays = {_name("obs", x): np.full((count, *x.shape), x.start, self._dtype(x)) for x in spaces.obs_leaves}
        inputs = {name: torch.from_numpy(x) for name, x in arrays.items()}
        if spaces.masked and f"obs.{MASK}" not in inputs:
            inputs[MASK] = torch.ones(count, sum(spaces.action_choices), dtype=torch.bool)
        if sum(self.state_sizes):
            inputs[STATE] = torch.zeros(count, sum(self.state_sizes))
        return inputs | ({"reward": torch.zeros(count)} if self.config.use_prev_action_reward else {})

    def _dtype(self, leaf: Leaf) -> str:
        """The input's dtype. float64 is kept only where the std is too small, relative to the mean, for float32."""
        if leaf.dtype != "float64":
            return leaf.dtype
        normalizer = self.model.inputs.normalized().get(leaf.name)
        offset = (
            isinstance(normalizer, Normalizer)
            and (normalizer.mean * normalizer.inverse_std).abs().max() > _MAX_FLOAT32_OFFSET
        )
        return "float64" if offset else "float32"

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        spaces = self.spaces
        timestep = {leaf.name: inputs[_name("obs", leaf)] for leaf in spaces.obs_leaves}
        zeros = torch.zeros(next(iter(timestep.values())).shape[0], 1)
        timestep |= {"first": zeros[:, 0] > 0, ENV: zeros[:, 0].int(), "prev_reward": zeros[:, 0]}
        if spaces.masked:
            mask = inputs[MASK] if MASK in inputs else inputs[f"obs.{MASK}"].flatten(1) != 0
            timestep[MASK] = torch.cat([_or_first_choice(head) for head in mask.split(spaces.action_choices, 1)], 1)
        core, *previous = inputs[STATE].split(self.state_sizes, 1) if STATE in inputs else (zeros[:, :0],)
        if previous:
            reward = inputs["reward"] * self.config.reward_scale
            timestep |= {"prev_action": previous[0], "first": previous[1][:, 0] == 0, "prev_reward": reward}
        timesteps = {name: x.unsqueeze(0) for name, x in timestep.items()}
        if self.actor_only and self.model.state_size:
            core = torch.cat((core, zeros.expand(-1, self.model.state_sizes[1])), 1)
        recorded, next_core = self.algorithm.act(self.model, timesteps, core, None)
        action = recorded["action"][0]
        pieces = action.split([leaf.size for leaf in spaces.action_leaves], 1)
        results = [_decode(leaf, piece, spaces) for leaf, piece in zip(spaces.action_leaves, pieces, strict=True)]
        if self.has_value:
            value = (
                self.algorithm.value(self.model, timesteps, core)
                if self.algorithm.value_needs_mask or "value" not in recorded
                else recorded["value"]
            )
            results.append(value.float().reshape(-1))
        if STATE in inputs:
            next_state = [next_core[:, : self.state_sizes[0]]] if self.state_sizes[0] else []
            if previous:
                next_state += [action, zeros + 1]
            results.append(torch.cat(next_state, 1))
        return tuple(results)


def _name(stem: str, leaf: Leaf) -> str:
    return ".".join([stem, *map(str, leaf.path)])


def _or_first_choice(mask: Tensor) -> Tensor:
    """Allow the first choice of a head that has no legal one, as `Spaces.read_mask` does."""
    return torch.cat((mask[:, :1] | ~mask.any(1, keepdim=True), mask[:, 1:]), 1)


def _decode(leaf: Leaf, values: Tensor, spaces: Spaces) -> Tensor:
    values = values.reshape(-1, *leaf.shape)
    if leaf.choices:
        return values.long() + torch.tensor(leaf.start)
    b, float32_max = spaces.bounds[leaf.path], np.finfo(np.float32).max
    middle, radius, low, high = (
        torch.tensor(np.clip(x, -float32_max, float32_max)).float() for x in (b.middle, b.radius, b.low, b.high)
    )
    values = torch.minimum(torch.maximum(middle + radius * values, low), high)
    return values.round().long() if b.is_integer else values


def check_target(out: Path) -> None:
    if out.suffix.lower() != ".onnx":
        raise SettingsError(f"--out={out} must end in .onnx.")
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise SettingsError("export needs packages: pip install onnx onnxscript, or asyncrl's onnx extra.")


@float32_default()
def export(checkpoint: Checkpoint, out: Path) -> list[str]:
    """Write the ONNX file, and return a line describing each of its inputs and outputs."""
    graph = _Graph(checkpoint)
    try:
        proto = _convert(graph, dynamic_batch=True)
    except Exception:
        try:
            proto = _convert(graph, dynamic_batch=False)  # a user's module may support only one batch size
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise RunError(f"torch.onnx cannot convert this network: {cause}") from error
    metadata = {"env": graph.config.env, "algo": graph.config.algo, "spaces": json.dumps(graph.spaces.describe())}
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as file:
            file.write(proto.SerializeToString())
    except OSError as error:
        raise SettingsError(f"Cannot write {out}: {error.strerror}. Change --out.") from None
    return [_describe(side, x) for side in ("input", "output") for x in getattr(proto.graph, side)]


def _convert(graph: _Graph, dynamic_batch: bool) -> Any:
    example = graph.example(_EXAMPLE_BATCH_SIZE if dynamic_batch else 1)
    batch = torch.export.Dim("batch", min=1)
    shapes = ({name: {0: batch} for name in example},) if dynamic_batch else None
    with _quiet():
        exported = torch.export.export(graph, (example,), dynamic_shapes=shapes, strict=False)
        names = {"input_names": list(example), "output_names": graph.outputs}
        program = torch.onnx.export(exported, dynamo=True, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
    assert program
    return program.model_proto


def _describe(side: str, value: Any) -> str:
    import onnx

    tensor = value.type.tensor_type
    shape = ", ".join("N" if size.dim_param else str(size.dim_value) for size in tensor.shape.dim)
    return f"{side:6}  {value.name}  {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's logs and warnings, which are about its internals."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
