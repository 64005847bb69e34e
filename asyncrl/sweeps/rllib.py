"""RLlib's experiment files, as asyncrl's settings. docs/migrating.md has the table."""

import re
from collections.abc import Callable
from typing import Any

import gymnasium

from asyncrl.config.fields import canonical, parse_float, parse_int, specs
from asyncrl.config.resolve import with_preset
from asyncrl.config.settings import Config
from asyncrl.envs.atari_protocol import named_protocol
from asyncrl.errors import SettingsError, nearest

Settings = dict[str, Any]
Say = Callable[[str], None]

_ALGORITHMS = {name: name.lower() for name in ("APPO", "IMPALA", "PPO", "A2C", "A3C", "DQN", "APEX", "R2D2")}
_ALGORITHMS["APEX_DQN"] = "apex"
_Q = ("dqn", "apex", "r2d2")
_DEFAULT_WORKERS = {"dqn": 1, "r2d2": 1, "apex": 32}
_STOP = {
    **dict.fromkeys(("timesteps_total", "num_env_steps_sampled_lifetime"), "train_for_steps"),
    "time_total_s": "train_for_seconds",
    **dict.fromkeys(("episode_reward_mean", "episode_return_mean"), "stop_at_score"),
}
_EVERY = {
    "lr": "learning_rate",
    "lr_schedule": "lr_schedule",
    "gamma": "gamma",
    "grad_clip": "max_grad_norm",
    "seed": "seed",
    "env_config": "env_kwargs",
    "opt_type": "optimizer",
    "decay": "rmsprop_decay",
    "epsilon": "rmsprop_eps",
    "adam_epsilon": "adam_eps",
    "model.use_lstm": "use_rnn",
    "model.lstm_cell_size": "rnn_size",
    "model.fcnet_hiddens": "encoder_mlp_layers",
    "model.fcnet_activation": "nonlinearity",
    "model.lstm_use_prev_action_reward": "use_prev_action_reward",
    "model.lstm_use_prev_action": "use_prev_action_reward",
}
_ACTOR_CRITICS = {
    "lambda": "gae_lambda",
    "lambda_": "gae_lambda",
    "entropy_coeff": "exploration_loss_coeff",
    "vf_loss_coeff": "value_loss_coeff",
    "vf_share_layers": "actor_critic_share_weights",
    "model.vf_share_layers": "actor_critic_share_weights",
}
_CLIPPED = {"clip_param": "ppo_clip_ratio", "kl_coeff": "kl_loss_coeff", "kl_target": "kl_target"}
_CLIPPED |= {"use_kl_loss": "use_kl_loss", "num_sgd_iter": "num_epochs", "num_epochs": "num_epochs"}
_BUFFERED = {"vtrace": "with_vtrace", "minibatch_buffer_size": "circular_buffer_size", "num_sgd_iter": "num_epochs"}
_REPLAY = {
    **{name: name for name in ("double_q", "dueling", "noisy", "n_step", "v_min", "v_max", "num_atoms", "burn_in")},
    "sigma0": "noisy_sigma",
    "hiddens": "q_head_layers",
    "use_h_function": "value_rescaling",
    "training_intensity": "replay_ratio",
    "model.max_seq_len": "sequence_length",
    "buffer_size": "replay_capacity",
    "capacity": "replay_capacity",
    "replay_burn_in": "burn_in",
    "learning_starts": "replay_start",
    "num_steps_sampled_before_learning_starts": "replay_start",
    "prioritized_replay": "prioritized",
    "prioritized_replay_alpha": "priority_alpha",
    "prioritized_replay_beta": "priority_beta",
    "final_prioritized_replay_beta": "priority_beta_final",
    "exploration_final_eps": "epsilon_final",
    "exploration_config.initial_epsilon": "epsilon_start",
    "exploration_config.final_epsilon": "epsilon_final",
    "exploration_config.epsilon_timesteps": "epsilon_decay_steps",
}
_ON_ATARI = {"clip_rewards": "atari_clip_rewards", "model.dim": "atari_frame_size"}
_COUNTERPARTS = {
    "appo": _ACTOR_CRITICS | _CLIPPED | _BUFFERED,
    "impala": _ACTOR_CRITICS | _BUFFERED,
    "ppo": _ACTOR_CRITICS | _CLIPPED | dict.fromkeys(("sgd_minibatch_size", "minibatch_size"), "batch_size"),
    **dict.fromkeys(("a2c", "a3c"), _ACTOR_CRITICS),
    **dict.fromkeys(_Q, _REPLAY),
}


def is_experiment_file(entries: list[tuple[str, Any]]) -> bool:
    sections = (value for key, value in entries if canonical(key) not in ("env_kwargs", "algo_kwargs", "variants"))
    return any(isinstance(x, dict) and x.keys() & {"run", "stop", "config"} for x in sections)


def variants(entries: list[tuple[str, Any]]) -> dict[str | None, Settings]:
    found: dict[str | None, Settings] = {}
    for name, experiment in entries:
        if name in found:
            raise SettingsError(f"{name} is set twice. Keep one.")
        if not (isinstance(experiment, dict) and "run" in experiment):
            raise SettingsError(f"{name} has no `run`. In RLlib's form, each experiment has run, env, stop and config.")
        found[name] = {"seeds" if key == "num_samples" else key: value for key, value in experiment.items()}
    return found


def translate(experiment: Settings, say: Say) -> Settings:
    """One point of an experiment's grid."""
    rest = dict(experiment)
    run, config, stop = (
        str(rest.pop("run")),
        _flat(rest.pop("config", None), "config"),
        _flat(rest.pop("stop", None), "stop"),
    )
    if (algo := _ALGORITHMS.get(run.upper())) is None:
        raise SettingsError(
            f"run: {run} is not offered.{nearest(run, _ALGORITHMS)} Choose from {', '.join(_ALGORITHMS)}."
        )
    s: Settings = {"algo": algo}
    if env := config.pop("env", None) or rest.get("env"):
        s["env"] = _todays_env(str(env), say)
    rest.pop("env", None)
    s |= {ours: stop.pop(key) for key in list(stop) if (ours := _STOP.get(key.rpartition("/")[2]))}
    if "grad_clip" in config:
        config["grad_clip"] = config["grad_clip"] or 0
    config = {key: value for key, value in config.items() if value not in (None, "auto")}
    s |= {ours: config.pop(key) for key, ours in (_EVERY | _COUNTERPARTS[algo]).items() if key in config}
    _convert_meanings(s, config, say)
    _convert_sizes(s, config, say)
    if ignored := [*rest, *(f"stop.{key}" for key in stop), *config]:
        say(f"Warning: for {run}, these have no counterpart, and are left out: {', '.join(map(str, ignored))}.")
    return s


def _flat(section: Any, name: str) -> Settings:
    if not isinstance(section or {}, dict):
        raise SettingsError(f"{name} must hold names and values.")
    flat: Settings = {}
    for key, value in (section or {}).items():
        if key in ("model", "exploration_config", "replay_buffer_config"):
            prefix = "" if key == "replay_buffer_config" else f"{key}."
            flat |= {f"{prefix}{inner}": x for inner, x in _flat(value, key).items()}
        else:
            flat[str(key)] = value
    return flat


def _todays_env(name: str, say: Say) -> str:
    """Gym's retired ids become the nearest that still runs."""
    today = name
    if old_atari := re.fullmatch(r"(\w+)Deterministic(-v[04])", name):
        today = f"{old_atari[1]}NoFrameskip{old_atari[2]}"
    elif (versioned := re.fullmatch(r"(\w+)-v\d+", name)) and not named_protocol(name):
        spec = gymnasium.registry.get(name)
        if not spec or (
            callable(spec.entry_point) and spec.entry_point.__module__ == "gymnasium.envs"
        ):  # it only raises
            versions = [(x.version or 0, x.id) for x in gymnasium.registry.values() if x.name == versioned[1]]
            today = max(versions, default=(0, name))[1]
    if today != name:
        say(f"Warning: {name} has been retired. Using {today}, whose scores may differ.")
    return today


def _number(values: Settings, key: str, parse: Callable[[Any], Any] = parse_float) -> Any:
    try:
        return parse(values[key])
    except ValueError as error:
        raise SettingsError(f"{key}: {values[key]!r} {error}") from None


def _convert_meanings(s: Settings, config: Settings, say: Say) -> None:
    algo = s["algo"]
    if "exploration_loss_coeff" in s and (weight := _number(s, "exploration_loss_coeff")) < 0:
        s["exploration_loss_coeff"] = -weight
        say(f"entropy_coeff: {weight:g} has the old sign. Using {-weight:g}, which rewards entropy.")
    if "value_loss_coeff" in s and algo != "ppo":
        s["value_loss_coeff"] = _number(s, "value_loss_coeff") / 2
        say("RLlib's vf_loss_coeff weighs half the squared error, so value_loss_coeff is half of it.")
    if (activation := s.get("nonlinearity", "relu")) not in specs(Config)["nonlinearity"].choices:
        config[f"model.fcnet_activation ({activation})"] = s.pop("nonlinearity")
    if algo == "apex" and not s.get("noisy"):  # its workers keep their own epsilons, whatever the schedule
        s["epsilon_ladder"] = True
    if s.get("use_rnn"):
        s["rnn_type"] = "lstm"
    if "lr_schedule" in s:
        s.pop("learning_rate", None)
    if algo == "appo" and {"kl_loss_coeff", "kl_target"} & s.keys():
        s.setdefault("use_kl_loss", False)
    if "num_atoms" in s:
        s |= {"distributional": "c51"} if _number(s, "num_atoms") > 1 else {"distributional": None, "num_atoms": "auto"}
    if "type" in config and algo in _Q:
        s["prioritized"] = "Prioritized" in str(config.pop("type"))
    if "observation_filter" in config:
        s["normalize_input"] = config.pop("observation_filter") != "NoFilter"
    if named_protocol(s.get("env", "")):
        s |= {ours: config.pop(key) for key, ours in _ON_ATARI.items() if key in config}
        if s.get("atari_frame_size") == 42:
            s["encoder_conv_architecture"] = "convnet_42"
        kwargs = s["env_kwargs"] if isinstance(s.get("env_kwargs"), dict) else {}
        if kwargs.get("frameskip") == 1:  # there, RLlib's own wrapper skips the frames
            s["env_kwargs"] = {key: value for key, value in kwargs.items() if key != "frameskip"}


def _convert_sizes(s: Settings, config: Settings, say: Say) -> None:
    def take(*keys: str) -> int | None:
        found = [max(_number({key: config.pop(key)}, key, parse_int), 1) for key in keys if key in config]
        return found[-1] if found else None

    algo = s["algo"]
    workers = take("num_workers", "num_rollout_workers", "num_env_runners")
    each = take("num_envs_per_worker", "num_envs_per_env_runner")
    samplers = workers or _DEFAULT_WORKERS.get(algo, 2)
    envs = samplers * (each or 1)
    if workers or each:
        s |= {"num_workers": samplers, "num_envs": envs}
    summed, rollout = take("sample_batch_size"), take("rollout_fragment_length")
    rollout = rollout or (summed and max(summed // (each or 1), 1))
    batch = take("train_batch_size") if algo != "a3c" and not (algo == "a2c" and rollout) else None
    if batch and algo in ("ppo", "a2c"):  # it is what one round collects
        s["num_envs"], rollout, batch = envs, -(-batch // envs), None
    if rollout:
        s["rollout"] = rollout
    unit = 1 if algo in _Q else rollout or 1
    if algo in _Q:
        if algo == "dqn" and batch and rollout:  # it trains on one batch after each rollout
            s.setdefault("replay_ratio", batch / (rollout * envs))
        ours = with_preset({"algo": algo}, "atari" if named_protocol(s.get("env", "")) else "discrete") | s
        if s.get("use_rnn", ours["use_rnn"]):
            unit = _number(ours, "sequence_length", parse_int)
            if s.pop("rollout", None):
                say("The rollout follows the sequences' length, since recurrent state is stored once for each.")
        if steps := take("target_network_update_freq"):
            trained = steps if algo == "apex" else steps * _number(ours, "replay_ratio")
            s["target_update_every"] = max(round(trained / (batch or ours["batch_size"])), 1)
    if batch:
        s["batch_size"] = max(round(batch / unit), 1) * unit
        if rollout and "num_epochs" in s:  # a round of rollouts arrives at once, and its last batch waits for them all
            updates = envs * rollout * _number(s, "num_epochs", parse_int) // s["batch_size"]
            s |= {"max_policy_lag": 5 * updates} if 5 * updates > specs(Config)["max_policy_lag"].default else {}
        if s["batch_size"] != batch:
            say(f"train_batch_size: {batch} becomes {s['batch_size']}, a whole number of sequences of {unit}.")
