"""Telling whether a factory has returned a tensor env. torch is imported only if it has."""

from typing import TYPE_CHECKING, Any

from gymnasium.vector import AutoresetMode, VectorEnv

if TYPE_CHECKING:
    from asyncrl.envs.tensor.env import TensorEnv

_GYMNASIUM = ("num_envs", "device", "single_observation_space", "single_action_space", "reset", "step")
_RSL_RL = ("num_envs", "device", "num_actions", "get_observations", "step")


def as_tensor_env(env: Any, name: str) -> "TensorEnv | None":
    from_vmas = type(env).__module__.partition(".")[0] == "vmas"
    if not (from_vmas or _has(env, _RSL_RL) or _follows_gymnasium(env)):
        return None
    from asyncrl.envs.tensor.adapters import RslRlEnv, VmasEnv
    from asyncrl.envs.tensor.env import GymnasiumTensorEnv, holds_tensors

    if from_vmas:
        return VmasEnv(env, name)
    if _has(env, _RSL_RL):
        return RslRlEnv(env)
    return GymnasiumTensorEnv(env) if holds_tensors(env.reset(seed=0)[0]) else None


def _has(env: Any, names: tuple[str, ...]) -> bool:
    return all(hasattr(env, name) for name in names)


def _follows_gymnasium(env: Any) -> bool:
    inner = getattr(env, "unwrapped", env)  # Gymnasium's wrappers do not forward attributes
    if not all(hasattr(env, name) or hasattr(inner, name) for name in _GYMNASIUM):
        return False
    declared = env.metadata.get("autoreset_mode") if isinstance(env, VectorEnv) else None
    return declared is None or AutoresetMode(declared) == AutoresetMode.SAME_STEP
