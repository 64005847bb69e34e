"""Every training setting, with its type, default and help. Flags, files and docs/settings.md come from here.

Each default below is a base value. `defaults.py` lays the env family's and the algorithm's over many of them.
The settings of only some algorithms are declared in `asyncrl/algorithms/`.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from asyncrl.algorithms.common.actor_critic import ActorCriticSettings
from asyncrl.algorithms.common.q_learning import QLearningSettings, QNetworkSettings
from asyncrl.algorithms.common.replay import ReplaySettings, TargetSettings
from asyncrl.algorithms.registry import ALGORITHMS, DEFAULT_ALGORITHM, algorithm_spec
from asyncrl.algorithms.spec import AlgorithmSpec
from asyncrl.config.fields import AUTO, parse_float, parse_int, parse_json, parse_text, setting
from asyncrl.config.policy_settings import PbtSettings, PolicySettings
from asyncrl.config.sample_factory import SampleFactorySettings, our_env_name
from asyncrl.core.errors import nearest
from asyncrl.core.plugins import REGISTERED

PRESETS = {
    "reference": "The published network and settings",
    "benchmark": "The fixed work on which speed is compared",
    "data_efficient": "Rainbow's settings for 100K steps, which the other replay algorithms can take too",
}
LIMITS = ("train_for_steps", "train_for_frames", "train_for_seconds", "stop_at_score")
PLUGIN_HELP = "A .py file or module to import first, which registers your own envs, encoders or algorithms."
OPPONENT_HELP = "In a game of several agents, whom to play against: random, a run's folder or a checkpoint file."

Schedule = str | tuple[tuple[int, float], ...]
EnvLike = str | Callable[..., Any]


def parse_env(value: Any) -> EnvLike:
    if callable(value):
        return value
    if not isinstance(value, str):
        raise ValueError("must be a name, or a function or class that builds the env: each worker builds its own.")
    return our_env_name(parse_text(value).strip())


def parse_device(value: Any) -> str:
    name = str(value).strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise ValueError("choose from auto, cpu, cuda, cuda:N, mps.")
    return name


def _parse_names(value: Any) -> tuple[str, ...]:
    names = value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
        raise ValueError("must be a list of names, such as: position velocity.")
    return tuple(dict.fromkeys(name.strip("\"'") if isinstance(value, str) else name for name in names))


def _parse_schedule(value: Any) -> Schedule:
    names, example = ("constant", "linear_decay"), "[[0, 3e-4], [1e6, 0]]"
    problem = f"must be constant, linear_decay or [step, rate] pairs in rising order of steps, such as '{example}'."
    if isinstance(value, str) and not value.lstrip().startswith("["):
        if value.lower() not in names:
            raise ValueError(problem + nearest(value, names))
        return value.lower()
    try:
        points = tuple((parse_int(step), parse_float(rate)) for step, rate in parse_json(value, example))
    except (TypeError, ValueError):
        raise ValueError(problem) from None
    if not points or any(a[0] >= b[0] for a, b in itertools.pairwise(points)) or min(map(min, points)) < 0:
        raise ValueError(problem)
    return points


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run"""

    algo: str = setting(
        DEFAULT_ALGORITHM,
        "The algorithm, built in or registered.",
        choices=tuple(ALGORITHMS),
        more_choices=REGISTERED["algo"],
    )
    algo_kwargs: dict[str, Any] = setting({}, "Keyword arguments for an algorithm of your own, as JSON.")
    env: EnvLike = setting(
        AUTO, "A built-in task, a Gymnasium id, module:factory or path/to/file.py:factory.", parse=parse_env
    )
    env_kwargs: dict[str, Any] = setting({}, "Keyword arguments for the env, as JSON.")
    plugin: str | None = setting(None, PLUGIN_HELP)
    preset: str | None = setting(
        None, "Fix the network, learning settings and env count on any machine.", choices=tuple(PRESETS)
    )
    train_dir: str = setting("train_dir", "The folder that holds runs.")
    experiment: str | None = setting(None, "The run's folder in train_dir. Without it, each run gets a new one.")
    variant: str | None = setting(None, "A label, by which report groups runs.")
    init_from: str | None = setting(None, "Start from the weights and network settings of this run or checkpoint.")
    restart_behavior: str = setting(
        "resume",
        "If the experiment exists: go on with it, move it aside and start again, or delete it and start again.",
        choices=("resume", "restart", "overwrite"),
    )
    seed: int = setting(AUTO, "Seeds the weights, the envs and the actions. Random by default.", low=0, high=2**63)
    train_for_steps: int | None = setting(None, "Stop at this many steps, counted across resumes.", low=1)
    train_for_frames: int | None = setting(
        None, "Stop at this many frames (steps times frame skip). Also spelt train_for_env_steps.", low=1
    )
    train_for_seconds: float | None = setting(None, "Stop after this much training time.", low=1e-3)
    stop_at_score: float | None = setting(None, "Stop when the mean score of the last 100 episodes reaches this.")
    save_every_sec: float = setting(120.0, "Time between checkpoints.", low=1e-3)
    keep_checkpoints: int = setting(2, "How many of the latest checkpoints to keep, beside the best.", low=1)
    save_milestones_every_steps: int | None = setting(
        None, "Also keep a permanent checkpoint this often. 0 or none is off.", low=0
    )
    experiment_summaries_interval: float = setting(5.0, "Seconds between lines of metrics.", low=0.1, high=10)
    with_wandb: bool = setting(False, "Also send the metrics to Weights & Biases. It needs the wandb extra.")
    wandb_project: str = setting("asyncrl", "The project there.")
    wandb_user: str | None = setting(None, "The user or team there. By default, wandb's own choice.")
    wandb_group: str | None = setting(None, "The group there. By default, the variant.")
    wandb_tags: tuple[str, ...] = setting((), "The run's tags there.", parse=_parse_names)
    max_restarts_per_hour: int = setting(60, "End the run if envs and workers break more often than this.", low=0)
    stall_timeout_sec: float = setting(
        300.0,
        "How long one step, reset, update or env's start may take before it counts as stuck. 0 is no limit.",
        low=0,
    )


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    """The env"""

    obs_keys: tuple[str, ...] = setting(
        (), "The entries of a Dict observation to use, as a.b if nested. All by default.", parse=_parse_names
    )
    info_keys: tuple[str, ...] = setting(
        (),
        "Numbers in info to report, as a.b if nested. Each counts as it last stood in an episode.",
        parse=_parse_names,
    )
    atari_sticky_actions: float | None = setting(
        None, "The chance that a frame repeats the last action. 0.25 for ALE/...-v5, else 0.", low=0, high=1
    )
    atari_noop_max: int | None = setting(
        None,
        "Start each game with up to this many idle frames: 30, or 0 for ALE/...-v5 with sticky actions.",
        low=0,
        high=10_000,
    )
    atari_episodic_life: bool | None = setting(None, "A lost life ends the training episode, not the game. On.")
    atari_clip_rewards: bool | None = setting(None, "Train on rewards clipped to -1 and 1. On.")
    atari_frame_size: int | None = setting(None, "The side of the grey frames. 84.", low=16, high=210)
    atari_frame_stack: int | None = setting(None, "Frames in an observation. 4.", low=1, high=15)
    atari_max_frames: int | None = setting(None, "Cut a game off after this many frames. 108,000.", low=4, high=2**30)
    atari_flicker: float | None = setting(None, "The chance that a frame is blanked. 0.", low=0, high=1)
    atari_full_action_space: bool | None = setting(None, "All 18 actions, not only those that the game uses. Off.")


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """Evaluation during training"""

    eval_every_steps: int | None = setting(
        None, "Score the policy on separate envs this often, and at the end. 0 or none is off.", low=0
    )
    eval_episodes: int = setting(10, "Episodes in each evaluation.", low=1)
    eval_frames: int | None = setting(None, "In place of a count, play whole episodes until this many frames.", low=1)
    eval_deterministic: bool = setting(False, "Take the most likely action, in place of sampling.")
    eval_max_episode_steps: int = setting(27_000, "Cut an episode off after this many steps, and flag it.", low=1)
    eval_opponent: str | None = setting(None, OPPONENT_HELP)
    eval_video: bool = setting(False, "Record the first episode of each evaluation in the run's videos folder.")


@dataclass(frozen=True, kw_only=True)
class MachineSettings:
    """The machine"""

    device: str = setting(AUTO, "Where the learner runs: auto, cpu, cuda, cuda:N or mps.", parse=parse_device)
    precision: str = setting(
        AUTO,
        "Arithmetic of the encoder and core. auto is int16 (fixed point) or bf16 for images, whichever suits the "
        "hardware and the network. Without images it is fp32, or int16 from 128 envs.",
        choices=("fp32", "bf16", "int16"),
    )
    inference: str = setting(
        AUTO,
        "central batches over all workers, on the device. local runs in each rollout worker, on the CPU.",
        choices=("central", "local"),
    )
    num_workers: int = setting(AUTO, "Rollout workers. Follows the usable cores.", low=1, high=4096)
    num_envs: int = setting(32, "Envs in all, shared out among the workers.", low=1, high=2**20)
    num_envs_per_worker: int = setting(AUTO, "Envs in each worker: another way to set num_envs.", low=1, high=2**20)
    policy_workers_per_policy: int = setting(1, "Processes for central inference.", low=1, high=64)
    learner_threads: int = setting(AUTO, "Compute threads of the learner.", low=1, high=1024)
    set_workers_cpu_affinity: bool = setting(True, "Pin each rollout worker, and its engines, to one core.")
    native_vector_env: bool = setting(
        AUTO, "Step a worker's envs as one vector env. auto is on for Atari and for ids that register one."
    )
    async_rl: bool = setting(AUTO, "Keep sampling while the learner trains. auto is off for ppo, a2c and pqn.")
    serial_mode: bool = setting(False, "Run everything in one process. Repeats exactly and suits a debugger.")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The network"""

    encoder: str | None = setting(None, "A registered encoder of your own, in place of the built-in one.")
    encoder_kwargs: dict[str, Any] = setting({}, "Keyword arguments for it, as JSON.")
    encoder_conv_architecture: str = setting(
        "convnet_small",
        "For images: 16-32-64 filters, the Doom net's 32-64-128, NatureCNN, the 42x42 net, data-efficient "
        "Rainbow's, A3C's 16-32, or IMPALA's ResNet.",
        choices=(
            "convnet_small",
            "convnet_simple",
            "convnet_atari",
            "convnet_42",
            "convnet_data_efficient",
            "convnet_a3c",
            "resnet_impala",
        ),
    )
    encoder_conv_mlp_layers: tuple[int, ...] = setting(
        (256,), "Dense layers after the convolutions.", low=1, high=2**16
    )
    encoder_mlp_layers: tuple[int, ...] = setting((64, 64), "Dense layers for other observations.", low=1, high=2**16)
    nonlinearity: str = setting("tanh", "The encoder's activation.", choices=("relu", "elu", "tanh"))
    layer_norm: bool = setting(False, "Normalise each layer before its activation.")
    policy_init_gain: float = setting(1.0, "Gain of the encoder's orthogonal starting weights.", low=1e-3)
    action_init_gain: float = setting(0.01, "Gain of the action head's starting weights.", low=0)
    initial_stddev: float = setting(1.0, "Starting spread of Box actions, whose bounds count as -1 and 1.", low=1e-3)
    center_one_sided_actions: bool = setting(
        False, "Shift a Box action that has one bound, so that the policy starts inside it. On for a new run."
    )
    use_rnn: bool = setting(False, "Put a recurrent core after the encoder.")
    rnn_type: str = setting("gru", "The recurrent core.", choices=("gru", "lstm"))
    rnn_size: int = setting(64, "Units in the recurrent core.", low=1, high=2**14)
    match_rnn_parameters: bool = setting(False, "Without use_rnn, dense layers with as many parameters take its place.")
    use_prev_action_reward: bool = setting(False, "Give the core the previous action and reward as well.")
    actor_critic_share_weights: bool = setting(True, "One encoder and core for policy and value, not one each.")
    normalize_input: bool = setting(True, "Standardise Box observations, but for pixels, by running statistics.")
    normalize_returns: bool = setting(True, "The critic predicts returns standardised by running statistics.")
    normalize_rewards: bool = setting(
        False,
        "A Q learner's values, and the previous reward that a core sees, are in units fitted to the rewards so far. "
        "On for those, unless rewards are clipped or there is a preset, reward_scale, v_min or v_max.",
    )
    stretch_pixels: bool = setting(
        False,
        "Stretch uint8 images that use under half of 0 to 255 over all of it. On for your own envs, unless "
        "pixel_mean or pixel_scale is given.",
    )
    pixel_mean: float = setting(0.0, "Subtracted from uint8 pixels.")
    pixel_scale: float = setting(255.0, "Then divides them.", low=1e-3)
    motion_gain: float = setting(
        1.0,
        "For uint8 frames stacked on the first axis, the built-in encoder multiplies each one's difference from their "
        "mean by this, so that what moves stands out. 1 is off.",
        low=0,
    )
    color_gain: float = setting(
        1.0,
        "The same for each channel's difference from grey, if channels are the last axis, so that colours stand out.",
        low=0,
    )
    patch_mean_gain: float = setting(
        1.0,
        "The same for each channel's mean over a patch of the first convolution. Below 1, it dims flashes and shade.",
        low=0,
    )


@dataclass(frozen=True, kw_only=True)
class LearningSettings:
    """Learning"""

    rollout: int = setting(32, "Rows per env in a trajectory, and how far gradients go back.", low=1, high=2**16)
    batch_size: int = setting(512, "Rows in one update. For appo and impala, a multiple of rollout.", low=1, high=2**24)
    num_epochs: int = setting(1, "How many updates each batch is used for (IMPACT's K).", low=1)
    gamma: float = setting(0.99, "The discount.", low=0, high=1)
    gae_lambda: float = setting(0.95, "The trace's lambda, in GAE, V-trace and pqn's returns.", low=0, high=1)
    reward_scale: float = setting(1.0, "Multiplies the reward that is trained on. Scores are not scaled.")
    optimizer: str = setting(
        "adam",
        "The optimiser. soap is Adam along each layer's principal axes: a dearer update that learns from fewer steps.",
        choices=("adam", "radam", "rmsprop", "centered_rmsprop", "soap"),
    )
    learning_rate: float = setting(4e-4, "The learning rate.", low=0)
    lr_schedule: Schedule = setting(
        "constant",
        "constant, linear_decay (to 0 at the run's limit) or [[step, rate], ...], interpolated linearly.",
        parse=_parse_schedule,
    )
    adam_beta1: float = setting(0.9, "Decay of Adam's first moment.", low=0, high=0.999999)
    adam_beta2: float = setting(0.999, "Decay of Adam's second moment.", low=0, high=0.999999)
    adam_eps: float = setting(1e-6, "Adam's epsilon.", low=1e-16)
    soap_max_side: int = setting(1024, "soap leaves a longer side of a weight matrix unrotated.", low=1, high=2**14)
    soap_refresh_every: int = setting(20, "Updates between refreshes of soap's axes.", low=1)
    rmsprop_decay: float = setting(0.99, "Decay of RMSProp's mean square.", low=0, high=0.999999)
    rmsprop_eps: float = setting(1e-5, "RMSProp's epsilon, inside the square root as in the papers.", low=1e-16)
    max_grad_norm: float = setting(4.0, "Clip the gradient to this norm. 0 is off.", low=0)
    target_update_every: int = setting(
        AUTO,
        "Updates between refreshes of the target. For appo, auto is the buffer's size times num_epochs, at least 8 "
        "without --preset reference.",
        low=1,
    )
    max_policy_lag: int = setting(1000, "Asynchronous actor-critics skip steps this many updates old.", low=1)


@dataclass(frozen=True)
class FileFlag:
    """From a file"""

    config: str | None = setting(None, "A YAML or JSON file of settings with these names. Flags win over it.")


_SPEC_GROUPS = tuple(dict.fromkeys(spec.own_settings for spec in ALGORITHMS.values() if spec.own_settings))
if TYPE_CHECKING:  # only an algorithm's own file reads these, and it knows their types

    class _SpecSettings: ...

else:
    _SpecSettings = dataclasses.make_dataclass("_SpecSettings", [], bases=_SPEC_GROUPS[::-1], frozen=True, kw_only=True)

GROUPS = (
    RunSettings,
    EnvSettings,
    EvalSettings,
    MachineSettings,
    ModelSettings,
    LearningSettings,
    ActorCriticSettings,
    QNetworkSettings,
    QLearningSettings,
    TargetSettings,
    ReplaySettings,
    *_SPEC_GROUPS,
    PolicySettings,
    PbtSettings,
    SampleFactorySettings,
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Config(
    SampleFactorySettings,
    PbtSettings,
    PolicySettings,
    _SpecSettings,
    ReplaySettings,
    TargetSettings,
    QLearningSettings,
    QNetworkSettings,
    ActorCriticSettings,
    LearningSettings,
    ModelSettings,
    MachineSettings,
    EvalSettings,
    EnvSettings,
    RunSettings,
):
    """The settings of a run, named as the flags are. Those left out are chosen for the env and the machine."""

    @property
    def spec(self) -> AlgorithmSpec:
        return algorithm_spec(self.algo)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in chosen(self).items())})"


def chosen(config: Config) -> dict[str, Any]:
    """The settings that have a value."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {name: value for name, value in values.items() if value is not AUTO}
