"""Every training setting, with its type, default and help. Flags, files and docs/settings.md come from here.

Each default below is a base value. The env family's and the algorithm's defaults override many of them (`defaults.py`).
Settings that only some algorithms read are declared in `asyncrl/algorithms/`.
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
from asyncrl.algorithms.sac import SacSettings
from asyncrl.algorithms.spec import AlgorithmSpec
from asyncrl.config.env_settings import EnvSettings, EvalSettings
from asyncrl.config.extension_settings import ExtensionSettings
from asyncrl.config.fields import AUTO, coerce, parse_float, parse_int, parse_json, parse_names, parse_text, setting
from asyncrl.config.policy_settings import PbtSettings, PolicySettings
from asyncrl.config.sample_factory import SampleFactorySettings, translate_env_name
from asyncrl.config.schedule import SCHEDULABLE, Stages, parse_stages
from asyncrl.core.errors import nearest
from asyncrl.core.plugins import BUILT_IN_CORES, REGISTERED

if TYPE_CHECKING:
    from asyncrl.core.spaces import Grid, Leaf

PRESETS = {
    "reference": "The published network and settings",
    "benchmark": "A fixed workload for speed comparisons",
    "data_efficient": "Rainbow's settings for 100K steps, which the other replay algorithms can also use",
}
KL_ADAPTIVE = ("kl_adaptive_epoch", "kl_adaptive_minibatch")
LIMITS = ("train_for_steps", "train_for_frames", "train_for_seconds", "stop_at_score")
PLUGIN_HELP = "A .py file or module to import first, which registers custom envs, encoders, cores or algorithms."

Schedule = str | tuple[tuple[int, float], ...]
EnvLike = str | Callable[..., Any]


def parse_env(value: Any) -> EnvLike:
    if callable(value):
        return value
    if not isinstance(value, str):
        raise ValueError("must be a name, or a function or class that builds the env: each worker builds its own.")
    return translate_env_name(parse_text(value).strip())


def parse_device(value: Any) -> str:
    name = str(value).strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise ValueError("choose from auto, cpu, cuda, cuda:N, mps.")
    return name


def _parse_schedule(value: Any) -> Schedule:
    names, example = ("constant", "linear_decay", *KL_ADAPTIVE), "[[0, 3e-4], [1e6, 0]]"
    problem = f"must be {', '.join(names)} or [step, rate] pairs in rising order of steps, such as '{example}'."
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
        "The algorithm to train with, built in or registered by a plugin.",
        choices=tuple(ALGORITHMS),
        registered_choices=REGISTERED["algo"],
    )
    algo_kwargs: dict[str, Any] = setting({}, "Keyword arguments for a custom algorithm, as JSON.")
    env: EnvLike = setting(
        AUTO,
        "Required for a new run: a built-in name, a Gymnasium id, module:factory or path/to/file.py:factory.",
        parse=parse_env,
    )
    env_kwargs: dict[str, Any] = setting({}, "Keyword arguments for the env, as JSON.")
    plugin: str | None = setting(None, PLUGIN_HELP)
    preset: str | None = setting(
        None,
        "A named set of network, learning and env-count settings that is the same on every machine.",
        choices=tuple(PRESETS),
    )
    train_dir: str = setting("train_dir", "The folder that holds the runs.")
    experiment: str | None = setting(
        None, "Name of the run's folder in train_dir. By default, each run gets a new folder."
    )
    variant: str | None = setting(None, "A label by which `asyncrl report` groups runs.")
    init_from: str | None = setting(
        None, "Initialise the weights and the network settings from this run folder or checkpoint file."
    )
    restart_behavior: str = setting(
        "resume",
        "What to do if the experiment exists: resume it, move it aside and restart, or overwrite it.",
        choices=("resume", "restart", "overwrite"),
    )
    seed: int = setting(
        AUTO, "Random seed for the weights, the envs and the actions. auto picks one at random.", low=0, high=2**63
    )
    train_for_steps: int | None = setting(
        None, "Stop after this many steps (agent actions), counted across resumes.", low=1
    )
    train_for_frames: int | None = setting(
        None,
        "Stop after this many frames (steps times frame skip). "
        "Sample Factory's name, train_for_env_steps, is an alias.",
        low=1,
    )
    train_for_seconds: float | None = setting(None, "Stop after this many seconds of training.", low=1e-3)
    stop_at_score: float | None = setting(None, "Stop when the mean score of the last 100 episodes reaches this value.")
    save_every_sec: float = setting(120.0, "Seconds between checkpoints.", low=1e-3)
    keep_checkpoints: int = setting(2, "Number of recent checkpoints to keep, in addition to the best one.", low=1)
    save_milestones_every_steps: int | None = setting(
        None, "Steps between permanent checkpoints, which are never deleted. 0 or none disables them.", low=0
    )
    experiment_summaries_interval: float = setting(
        5.0,
        "Seconds between status lines, and the most between records of the metrics, which also follow progress.",
        low=0.1,
        high=10,
    )
    with_wandb: bool = setting(False, "Also log the metrics to Weights & Biases. Requires the wandb extra.")
    wandb_project: str = setting("asyncrl", "The Weights & Biases project.")
    wandb_user: str | None = setting(None, "The Weights & Biases entity (user or team). By default, wandb chooses it.")
    wandb_group: str | None = setting(None, "The run's Weights & Biases group. By default, the value of variant.")
    wandb_tags: tuple[str, ...] = setting((), "The run's Weights & Biases tags.", parse=parse_names)
    max_restarts_per_hour: int = setting(
        60, "Abort the run if envs and workers fail more than this many times in an hour.", low=0
    )
    stall_timeout_sec: float = setting(
        300.0,
        "Seconds that one step, reset, update or env start-up may take before it counts as stalled. 0 disables the "
        "timeout.",
        low=0,
    )


@dataclass(frozen=True, kw_only=True)
class MachineSettings:
    """The machine"""

    device: str = setting(AUTO, "The learner's device: auto, cpu, cuda, cuda:N or mps.", parse=parse_device)
    precision: str = setting(
        AUTO,
        "Numeric precision of the encoder and core. With images, auto is int16 (fixed point) or bf16, whichever suits "
        "the hardware and the network. Without images, auto is fp32.",
        choices=("fp32", "bf16", "int16"),
    )
    update_mode: str = setting(
        AUTO,
        "How the learner runs its update: graph captures it, as a CUDA graph on a GPU and as a fused program on a CPU, "
        "and eager runs its Python every time. auto is graph, except on mps.",
        choices=("graph", "eager"),
    )
    inference: str = setting(
        AUTO,
        "Where actions are computed: central batches all workers' requests on the device, and local runs in each "
        "rollout worker on the CPU. auto is local if device is cpu, else central.",
        choices=("central", "local"),
    )
    num_workers: int = setting(AUTO, "Number of rollout workers. auto depends on the usable cores.", low=1, high=4096)
    num_envs: int = setting(32, "Total number of envs, divided among the rollout workers.", low=1, high=2**20)
    num_envs_per_worker: int = setting(
        AUTO, "Number of envs in each rollout worker, as an alternative to num_envs.", low=1, high=2**20
    )
    policy_workers_per_policy: int = setting(1, "Number of inference workers, with central inference.", low=1, high=64)
    learner_threads: int = setting(
        AUTO, "Number of CPU threads for the learner. auto depends on the cores and the network.", low=1, high=1024
    )
    set_workers_cpu_affinity: bool = setting(True, "Pin each rollout worker, and its Doom engines, to one core.")
    native_vector_env: bool = setting(
        AUTO, "Step a worker's envs as one vector env. auto is on for Atari and for ids that register one."
    )
    async_rl: bool = setting(
        AUTO, "Keep collecting while the learner trains. auto is off for ppo, a2c and pqn, and otherwise on."
    )
    serial_mode: bool = setting(
        False, "Run every component in one process, so that a seed reproduces the run and a debugger works."
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The network"""

    encoder: str | None = setting(None, "Name of a registered custom encoder, which replaces the built-in one.")
    encoder_kwargs: dict[str, Any] = setting({}, "Keyword arguments for the custom encoder, as JSON.")
    encoder_conv_architecture: str = setting(
        "convnet_small",
        "The convolutional network for images. The choices are, in order: 16-32-64 filters, 16-32-32-64 with a max "
        "pool, Sample Factory's Doom network (32-64-128), NatureCNN, a network for 42x42 frames, data-efficient "
        "Rainbow's, A3C's (16-32), IMPALA's ResNet, and Beyond The Rainbow's, which is twice as wide and has spectral "
        "normalisation.",
        choices=(
            "convnet_small",
            "convnet_pooled",
            "convnet_simple",
            "convnet_atari",
            "convnet_42",
            "convnet_data_efficient",
            "convnet_a3c",
            "resnet_impala",
            "resnet_btr",
        ),
    )
    encoder_conv_mlp_layers: tuple[int, ...] = setting(
        (256,), "Widths of the dense layers after the convolutions.", low=1, high=2**16
    )
    encoder_grid_filters: tuple[int, ...] = setting(
        (),
        "Filters of each 3x3 convolution on a small grid, such as a board, before encoder_mlp_layers. Integer codes "
        "are embedded first. With none, a grid is a flat vector. A new run without a preset has 16.",
        low=1,
        high=2**10,
    )
    encoder_mlp_layers: tuple[int, ...] = setting(
        (64, 64), "Widths of the dense layers for observations that are not images.", low=1, high=2**16
    )
    nonlinearity: str = setting(
        "tanh", "The activation function of the built-in hidden layers.", choices=("relu", "elu", "tanh")
    )
    layer_norm: bool = setting(False, "Apply layer normalisation before each activation.")
    policy_init_gain: float = setting(
        1.0, "Gain of the orthogonal initialisation of the built-in hidden layers.", low=1e-3
    )
    action_init_gain: float = setting(0.01, "Gain of the action head's initialisation.", low=0)
    initial_stddev: float = setting(
        1.0, "Initial standard deviation of Box actions, in units where their bounds are -1 and 1.", low=1e-3
    )
    adaptive_stddev: bool = setting(
        False, "Compute the standard deviation of Box actions from the observation. It starts at initial_stddev."
    )
    center_one_sided_actions: bool = setting(
        False,
        "Shift a Box action that has only one bound, so that the initial policy is inside the bound. On by default "
        "for a new run.",
    )
    use_rnn: bool = setting(False, "Add a recurrent core after the encoder.")
    rnn_type: str = setting(
        "gru",
        "Type of the recurrent core, built in or registered by a plugin.",
        choices=BUILT_IN_CORES,
        registered_choices=REGISTERED["rnn_type"],
    )
    rnn_kwargs: dict[str, Any] = setting({}, "Keyword arguments for a custom core, as JSON.")
    rnn_num_layers: int = setting(1, "Number of layers in the recurrent core.", low=1, high=64)
    rnn_window: int = setting(
        16, "Timesteps that each transformer layer attends to, including the current one.", low=2, high=1024
    )
    rnn_size: int = setting(64, "Number of hidden units in the recurrent core.", low=1, high=2**14)
    match_rnn_parameters: bool = setting(
        False, "Without use_rnn, replace the recurrent core with dense layers that have as many parameters."
    )
    use_prev_action_reward: bool = setting(False, "Also feed the previous action and reward to the core.")
    actor_critic_share_weights: bool = setting(
        True, "Share one encoder and core between the policy and the value function."
    )
    critic_obs_keys: tuple[str, ...] = setting(
        (),
        "Keys of a Dict observation that only the critic sees, with a.b for a nested key. The trained policy acts "
        "without them.",
        parse=parse_names,
    )
    normalize_input: bool = setting(True, "Standardise Box observations other than pixels, with running statistics.")
    normalize_returns: bool = setting(True, "Standardise the critic's targets with running statistics.")
    normalize_rewards: bool = setting(
        False,
        "Rescale a Q learner's values, and the previous reward that is fed to a core, by the size of the rewards so "
        "far. On by default in those cases, unless rewards are clipped or preset, reward_scale, v_min or v_max is "
        "given.",
    )
    stretch_pixels: bool = setting(
        False,
        "Rescale uint8 images that use less than half of the range 0 to 255 to the full range. On by default for "
        "custom envs, unless pixel_mean or pixel_scale is given.",
    )
    pixel_mean: float = setting(0.0, "Value subtracted from uint8 pixels, before they are divided by pixel_scale.")
    pixel_scale: float = setting(255.0, "Divisor of uint8 pixels, after pixel_mean is subtracted.", low=1e-3)
    motion_gain: float = setting(
        1.0,
        "Gain that emphasises motion in uint8 frames stacked on the first axis: the built-in encoder multiplies each "
        "frame's difference from the stack's mean by it. 1 has no effect.",
        low=0,
    )
    color_gain: float = setting(
        1.0,
        "Gain that emphasises colour in channels-last uint8 images: the built-in encoder multiplies each channel's "
        "difference from grey by it. 1 has no effect.",
        low=0,
    )
    patch_mean_gain: float = setting(
        1.0,
        "Gain on each channel's mean over a patch of the built-in encoder's first convolution, for uint8 images. "
        "Values below 1 suppress flashes and shading, and 1 has no effect.",
        low=0,
    )

    def grid_of(self, leaf: "Leaf") -> "Grid | None":
        """The layout of an observation that the network reads as a small grid."""
        return leaf.grid if self.encoder_grid_filters and not self.encoder else None


@dataclass(frozen=True, kw_only=True)
class LearningSettings:
    """Learning"""

    rollout: int = setting(
        32,
        "Length of a trajectory in timesteps. Gradients propagate back this far, or sequence_length with a replay.",
        low=1,
        high=2**16,
    )
    batch_size: int = setting(
        512,
        "Timesteps in one update. It must be a multiple of rollout for appo and impala, and of sequence_length with a "
        "replay. a2c and a3c always use one rollout.",
        low=1,
        high=2**24,
    )
    num_epochs: int = setting(1, "Number of times that each collected timestep is trained on (IMPACT's K).", low=1)
    gamma: float = setting(0.99, "The discount factor.", low=0, high=1)
    gae_lambda: float = setting(0.95, "The lambda of GAE, V-trace and pqn's Q(lambda) returns.", low=0, high=1)
    reward_scale: float = setting(1.0, "Factor that multiplies the training reward. Scores are not scaled.")
    optimizer: str = setting(
        "adam",
        "The optimiser. soap runs Adam along each layer's principal axes: an update costs more, but learning takes "
        "fewer steps.",
        choices=("adam", "radam", "rmsprop", "centered_rmsprop", "soap"),
    )
    learning_rate: float = setting(
        4e-4, "The learning rate, or its initial value if lr_schedule decays or adapts it.", low=0
    )
    lr_schedule: Schedule = setting(
        "constant",
        "The learning rate schedule: constant, linear_decay (to 0 at the run's limit), [[step, rate], ...], which "
        "is interpolated linearly, or kl_adaptive_epoch or kl_adaptive_minibatch, which adapt it to the policy's KL "
        "divergence after each epoch or update.",
        parse=_parse_schedule,
    )
    schedule: Stages = setting(
        (),
        "For appo and impala, [[step, {setting: value}], ...]: from each step on, those settings have those values. "
        f"It can change {', '.join(SCHEDULABLE)}.",
        parse=lambda value: parse_stages(value, lambda changes: coerce(Config, changes)),
    )
    lr_schedule_kl_threshold: float = setting(
        0.008,
        "An adaptive rate is divided by 1.5 if the KL divergence from the behaviour policy is over twice this, and "
        "multiplied by 1.5 if it is under half.",
        low=1e-9,
    )
    lr_adaptive_min: float = setting(1e-6, "The lowest value of an adaptive learning rate.", low=0)
    lr_adaptive_max: float = setting(1e-2, "The highest value of an adaptive learning rate.", low=0)
    adam_beta1: float = setting(0.9, "Decay rate of Adam's first moment.", low=0, high=0.999999)
    adam_beta2: float = setting(0.999, "Decay rate of Adam's second moment.", low=0, high=0.999999)
    adam_eps: float = setting(1e-6, "The epsilon in Adam's denominator.", low=1e-16)
    soap_max_side: int = setting(
        1024,
        "Largest dimension of a weight matrix that soap rotates. Larger dimensions are left unrotated.",
        low=1,
        high=2**14,
    )
    soap_refresh_every: int = setting(20, "Updates between recomputations of soap's principal axes.", low=1)
    rmsprop_decay: float = setting(0.99, "Decay rate of RMSProp's mean square.", low=0, high=0.999999)
    rmsprop_eps: float = setting(1e-5, "RMSProp's epsilon, added inside the square root as in the papers.", low=1e-16)
    max_grad_norm: float = setting(4.0, "Clip the gradient to this norm. 0 disables clipping.", low=0)
    weight_decay: float = setting(
        0.0, "Each update shrinks every parameter by this times the learning rate, as in AdamW.", low=0, high=100
    )
    target_update_every: int = setting(
        AUTO,
        "Updates between refreshes of the target network. For appo, auto is circular_buffer_size times num_epochs, "
        "and at least 8 without --preset reference. It is also the period of the adaptive KL weight.",
        low=1,
    )
    max_policy_lag: int = setting(
        1000, "Asynchronous actor-critics skip timesteps whose policy lag is this many updates or more.", low=1
    )


@dataclass(frozen=True)
class FileFlag:
    """From a file"""

    config: str | None = setting(
        None, "A YAML or JSON file of settings, named as the flags are. Flags override the file."
    )


_ALGORITHM_GROUPS = tuple(dict.fromkeys(spec.own_settings for spec in ALGORITHMS.values() if spec.own_settings))
if TYPE_CHECKING:  # only the algorithm that declares these settings reads them, through its typed dataclass

    class _SpecSettings: ...

else:
    _SpecSettings = dataclasses.make_dataclass(
        "_SpecSettings", [], bases=_ALGORITHM_GROUPS[::-1], frozen=True, kw_only=True
    )

SECTIONS = (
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
    SacSettings,
    *_ALGORITHM_GROUPS,
    ExtensionSettings,
    PolicySettings,
    PbtSettings,
    SampleFactorySettings,
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Config(
    SampleFactorySettings,
    PbtSettings,
    PolicySettings,
    ExtensionSettings,
    _SpecSettings,
    SacSettings,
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
    def largest_batch_size(self) -> int:
        return max([self.batch_size, *(changes.get("batch_size", 0) for _, changes in self.schedule)])

    @property
    def spec(self) -> AlgorithmSpec:
        return algorithm_spec(self.algo)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in chosen(self).items())})"


def chosen(config: Config) -> dict[str, Any]:
    """The settings that are not AUTO."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {name: value for name, value in values.items() if value is not AUTO}
