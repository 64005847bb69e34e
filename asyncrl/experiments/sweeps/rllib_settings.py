"""Converts the keys of an RLlib `config` to the settings that mean the same, and reports what must differ."""

import logging
import math

from asyncrl.config.context import Settings
from asyncrl.config.defaults import ResolvedSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.settings import Config
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.experiments.sweeps.rllib_config import RllibConfig

logger = logging.getLogger(__name__)

_Q_LEARNERS = ("dqn", "apex", "r2d2")
_DEFAULT_WORKERS = {"dqn": 1, "r2d2": 1, "apex": 32}
_DEFAULT_IMPALA_BATCH, _DEFAULT_A2C_BATCH = 500, 200

_COMMON = {"gamma": "gamma", "seed": "seed", "env_config": "env_kwargs"}
_LSTM = {
    "model.lstm_cell_size": "rnn_size",
    **dict.fromkeys(("model.lstm_use_prev_action_reward", "model.lstm_use_prev_action"), "use_prev_action_reward"),
}
_EPOCHS = dict.fromkeys(("num_sgd_iter", "num_epochs"), "num_epochs")
_CIRCULAR_BUFFER = _EPOCHS | {
    **dict.fromkeys(("minibatch_buffer_size", "circular_buffer_num_batches"), "circular_buffer_size"),
    "circular_buffer_iterations_per_batch": "num_epochs",
}
_Q_LEARNING = {
    **{name: name for name in ("double_q", "dueling", "noisy", "n_step")},
    **dict.fromkeys(("hiddens", "model.head_fcnet_hiddens"), "q_head_layers"),
    **dict.fromkeys(("buffer_size", "capacity"), "replay_capacity"),
    **dict.fromkeys(
        ("learning_starts", "min_size_for_sampling", "num_steps_sampled_before_learning_starts"), "replay_start"
    ),
    "use_h_function": "value_rescaling",
    "training_intensity": "replay_ratio",
    "prioritized_replay": "prioritized",
}
_SEQUENCES = {"model.max_seq_len": "sequence_length", "burn_in": "burn_in", "replay_burn_in": "burn_in"}
_PRIORITIES = {
    **dict.fromkeys(("prioritized_replay_alpha", "alpha"), "priority_alpha"),
    **dict.fromkeys(("prioritized_replay_beta", "beta"), "priority_beta"),
}
_EPSILON = {
    "exploration_config.initial_epsilon": "epsilon_start",
    **dict.fromkeys(("exploration_final_eps", "exploration_config.final_epsilon"), "epsilon_final"),
    "exploration_config.epsilon_timesteps": "epsilon_decay_steps",
}


class Translator:
    """`settings` starts with the algorithm and the env. A setting is added only if the trial will read it."""

    def __init__(self, settings: Settings, config: RllibConfig) -> None:
        self._settings, self._config = dict(settings), config
        self._algo: str = settings["algo"]
        self._atari = named_protocol(settings.get("env", "")) is not None

    def translate(self) -> Settings:
        self._settings |= self._config.renamed(_COMMON)
        if self._atari:
            self._atari_preprocessing()
        self._network()
        if self._algo in _Q_LEARNERS:
            self._q_learning()
            self._priorities()
            self._exploration()
            self._replay_sizes()
            summed_steps = 1
        else:
            self._actor_critic_loss()
            self._batch_reuse()
            summed_steps = self._actor_critic_sizes()
            if self._algo in ("appo", "ppo"):
                self._clip_and_kl()
        self._learning_rate()
        self._optimizer(summed_steps)
        return self._settings

    def _atari_preprocessing(self) -> None:
        s = self._settings
        s |= self._config.renamed({"clip_rewards": "atari_clip_rewards", "model.dim": "atari_frame_size"})
        if s.get("atari_frame_size") == 42:
            s["encoder_conv_architecture"] = "convnet_42"
        if s.get("env_kwargs", {}).get("frameskip") == 1:  # RLlib's own wrapper then skips the frames
            del s["env_kwargs"]["frameskip"]

    def _network(self) -> None:
        s, config = self._settings, self._config
        s |= config.renamed({"model.use_lstm": "use_rnn"})
        recurrent = s.get("use_rnn", self._algo == "r2d2")
        if recurrent:
            s["rnn_type"] = "lstm"
        s |= config.renamed(_LSTM, active=recurrent)
        s |= config.renamed({"model.fcnet_hiddens": "encoder_mlp_layers"}, active=not self._atari)
        activation = "model.conv_activation" if self._atari else "model.fcnet_activation"
        if config.remaining.get(activation) in settings_of(Config)["nonlinearity"].choices:
            s["nonlinearity"] = config.take(activation)
        if self._atari:
            if config.remaining.get("observation_filter") == "NoFilter":
                config.take("observation_filter")
        elif "observation_filter" in config:
            s["normalize_input"] = config.take("observation_filter") != "NoFilter"

    def _learning_rate(self) -> None:
        s, config = self._settings, self._config
        if "lr_schedule" in config:
            s |= config.renamed({"lr_schedule": "lr_schedule"})
            config.renamed({"lr": "learning_rate"}, active=False)
        elif config.is_list("lr"):
            s |= config.renamed({"lr": "lr_schedule"})
        elif "lr" in config:
            s |= config.renamed({"lr": "learning_rate"}) | {"lr_schedule": "constant"}

    def _optimizer(self, summed_steps: int) -> None:
        """RLlib's gradient is `summed_steps` times ours, where it sums the loss that we average."""
        s, config = self._settings, self._config
        s |= {"optimizer": "adam"} | config.renamed({"opt_type": "optimizer"})
        rmsprop = s["optimizer"] == "rmsprop"
        s |= config.renamed({"adam_epsilon": "adam_eps"}, active=not rmsprop)
        s |= config.renamed({"decay": "rmsprop_decay", "epsilon": "rmsprop_eps"}, active=rmsprop)
        s |= config.renamed(dict.fromkeys(("grad_norm_clipping", "grad_clip"), "max_grad_norm"))
        if rmsprop:
            epsilon = s.get("rmsprop_eps", 0.1)
            if config.remaining.get("framework") == "torch":  # PyTorch adds epsilon after the square root
                epsilon **= 2
            s["rmsprop_eps"] = max(epsilon / summed_steps**2, settings_of(Config)["rmsprop_eps"].low or 0)
        if s.get("max_grad_norm"):
            s["max_grad_norm"] /= summed_steps
        scaled = [f"{name}={s[name]:g}" for name in ("max_grad_norm", "rmsprop_eps") if s.get(name)]
        if scaled and summed_steps > 1:
            logger.info(
                f"RLlib sums {self._algo}'s loss where asyncrl averages it, so its gradients are {summed_steps} "
                f"times larger. Using {' and '.join(scaled)}, which have the same effect."
            )

    def _sampling(self) -> tuple[int, int, int | None]:
        """The total env count, the envs per worker, and the rollout if the file gives one."""
        config = self._config
        workers = config.count("num_workers", "num_rollout_workers", "num_env_runners")
        per_worker = config.count("num_envs_per_worker", "num_envs_per_env_runner")
        samplers = workers or _DEFAULT_WORKERS.get(self._algo, 2)
        envs = samplers * (per_worker or 1)
        if workers or per_worker:
            self._settings |= {"num_workers": samplers, "num_envs": envs}
        if rollout := config.count("sample_batch_size"):
            logger.info(
                f"sample_batch_size: {rollout} is read as the steps of each env, as in RLlib since September 2018. "
                "If the file is older, divide it by num_envs_per_worker."
            )
        return envs, per_worker or 1, config.count("rollout_fragment_length") or rollout

    def _train_batch(self) -> int | None:
        learners = self._config.count("num_learners") or 1
        batch = self._config.count("train_batch_size")
        per_learner = self._config.count("train_batch_size_per_learner")
        return per_learner * learners if per_learner else batch

    def _set_batch(self, batch: int, sequence: int) -> None:
        size = self._settings["batch_size"] = max(round(batch / sequence), 1) * sequence
        if size != batch:
            logger.info(f"train_batch_size: {batch} becomes {size}, a whole number of sequences of {sequence}.")

    def _actor_critic_loss(self) -> None:
        s, config = self._settings, self._config
        s |= config.renamed(dict.fromkeys(("vf_share_layers", "model.vf_share_layers"), "actor_critic_share_weights"))
        s |= config.renamed({"vf_loss_coeff": "value_loss_coeff"})
        if "value_loss_coeff" in s and self._algo != "ppo":
            s["value_loss_coeff"] /= 2
            logger.info("RLlib's vf_loss_coeff weighs half the squared error, so value_loss_coeff is half of it.")

        for key in ("entropy_coeff", "entropy_coeff_schedule"):
            if key in config:
                (_, weight), *later = config.schedule(key)
                s["exploration_loss_coeff"] = abs(weight)
                if weight < 0:
                    logger.info(f"{key}: {weight:g} has the old sign. Using {-weight:g}, which rewards entropy.")
                if later:
                    logger.warning(f"Warning: {key} cannot follow a schedule here. It stays at {abs(weight):g}.")

        vtrace = False
        if self._algo in ("appo", "impala"):
            s |= config.renamed({"vtrace": "with_vtrace"})
            vtrace = s.get("with_vtrace", True)
        if vtrace:  # RLlib's V-trace has no lambda
            s["gae_lambda"] = 1.0
        s |= config.renamed(dict.fromkeys(("lambda", "lambda_"), "gae_lambda"), active=not vtrace)

    def _batch_reuse(self) -> None:
        s, config = self._settings, self._config
        if self._algo == "ppo":
            s |= config.renamed(_EPOCHS | dict.fromkeys(("sgd_minibatch_size", "minibatch_size"), "batch_size"))
        elif self._algo in ("appo", "impala"):
            s |= config.renamed(_CIRCULAR_BUFFER)
        if self._algo == "appo" and config.new_stack and "target_network_update_freq" in config:
            cycle = s.setdefault("circular_buffer_size", 4) * s.setdefault("num_epochs", 2)
            s["target_update_every"] = max(round(config.number("target_network_update_freq", 1) * cycle), 1)

    def _actor_critic_sizes(self) -> int:
        """Returns how many times larger RLlib's loss is than ours."""
        s = self._settings
        envs, per_worker, rollout = self._sampling()
        if rollout:
            s["rollout"] = rollout
        if self._algo == "a3c":  # both sum over time, and we average over a replica's envs
            return per_worker
        if self._algo in ("ppo", "a2c"):
            if (self._algo == "ppo" or not rollout) and (batch := self._train_batch()):  # what one round collects
                s["num_envs"], s["rollout"] = envs, math.ceil(batch / envs)
            if self._algo == "ppo":
                return 1
            return envs * s["rollout"] if "rollout" in s else _DEFAULT_A2C_BATCH
        if batch := self._train_batch():
            self._set_batch(batch, rollout or 1)
        if batch and rollout and "num_epochs" in s:  # a round of rollouts arrives at once, and its last batch waits
            lag = 5 * (envs * rollout * s["num_epochs"] // s["batch_size"])
            if lag > settings_of(Config)["max_policy_lag"].default:
                s["max_policy_lag"] = lag
        if self._algo == "impala" and not self._config.new_stack:
            return batch or _DEFAULT_IMPALA_BATCH
        return 1

    def _clip_and_kl(self) -> None:
        s, config = self._settings, self._config
        s |= config.renamed({"clip_param": "ppo_clip_ratio"})
        mentioned = "kl_coeff" in config or "kl_target" in config
        penalty = config.flag("use_kl_loss", self._algo == "ppo" and mentioned)
        kl = config.renamed({"kl_coeff": "kl_loss_coeff", "kl_target": "kl_target"}, active=penalty)
        if not penalty or kl.get("kl_loss_coeff") == 0:
            s["use_kl_loss"] = False
            return
        s |= {"use_kl_loss": True, "kl_loss_coeff": 0.2 if self._algo == "ppo" else 1.0, "kl_target": 0.01} | kl
        if self._algo == "ppo" and s["kl_target"] and {"num_envs", "rollout", "batch_size", "num_epochs"} <= s.keys():
            # RLlib adapts the weight once for each round of epochs.
            minibatches = math.ceil(s["num_envs"] * s["rollout"] / s["batch_size"])
            s["target_update_every"] = minibatches * s["num_epochs"]

    def _q_learning(self) -> None:
        s, config = self._settings, self._config
        if config.is_list("n_step"):
            low, high = config.interval("n_step")
            s["n_step"] = (low + high) // 2
            logger.warning(f"Warning: n_step cannot be drawn from {low} to {high} here. Using {s['n_step']}.")
        if self._algo == "dqn":  # RLlib's DQN has these unless the file turns them off
            s |= {"double_q": True, "dueling": True, "prioritized": True}
        s |= config.renamed(_Q_LEARNING)
        s |= config.renamed({"sigma0": "noisy_sigma"}, active=s.get("noisy", False))

        recurrent = s.get("use_rnn", self._algo == "r2d2")
        s |= config.renamed(_SEQUENCES, active=recurrent)
        if recurrent and "zero_init_states" in config:
            s["stored_state"] = not config.flag("zero_init_states", True)

        atoms = config.count("num_atoms") or 1
        if atoms > 1:
            s |= {"distributional": "c51", "num_atoms": atoms}
        if support := config.renamed({"v_min": "v_min", "v_max": "v_max"}, active=atoms > 1):
            s |= {"v_min": -10.0, "v_max": 10.0} | support
            s.setdefault("value_rescaling", self._algo == "r2d2")  # rescaling would space the atoms unevenly

    def _priorities(self) -> None:
        s, config = self._settings, self._config
        if "type" in config:
            s["prioritized"] = "Prioritized" in str(config.take("type"))
        prioritized = s.get("prioritized", True)
        s |= config.renamed(_PRIORITIES, active=prioritized)
        anneals = prioritized and self._algo == "dqn"
        if anneals:
            s["priority_beta_final"] = None
        s |= config.renamed({"final_prioritized_replay_beta": "priority_beta_final"}, active=anneals)
        if s.get("priority_beta_final") not in (None, s.get("priority_beta", 0.4)):
            logger.warning(
                "Warning: the replay's beta reaches its final value at the run's limit, not on RLlib's schedule."
            )

    def _exploration(self) -> None:
        s, config = self._settings, self._config
        if self._algo == "apex":  # Ape-X's workers keep their own epsilons, whatever the schedule
            s["epsilon_ladder"] = True
            others = ("epsilon", "schedule_max_timesteps", "exploration_fraction")
            config.renamed(_EPSILON | dict.fromkeys(others, "epsilon_final"), active=False)
            return
        if self._algo == "r2d2":
            s["epsilon_ladder"] = False
        given = config.renamed(_EPSILON)
        if "schedule_max_timesteps" in config or "exploration_fraction" in config:
            steps = config.number("schedule_max_timesteps", 100_000) * config.number("exploration_fraction", 0.1)
            given["epsilon_decay_steps"] = max(round(steps), 1)
        if "epsilon" in config:
            points = config.schedule("epsilon")
            (first_step, start), (steps, final) = points[0], points[-1]
            given = {"epsilon_start": start, "epsilon_final": final, "epsilon_decay_steps": max(steps, 1)}
            if len(points) > 2 or first_step:
                logger.warning(
                    f"Warning: epsilon goes from {start:g} to {final:g} in one straight line, over {steps:,} steps."
                )
        if given:
            s |= {"epsilon_start": 1.0, "epsilon_final": 0.02, "epsilon_decay_steps": 10_000} | given
            if s["epsilon_start"] == s["epsilon_final"]:
                del s["epsilon_decay_steps"]

    def _replay_sizes(self) -> None:
        s = self._settings
        envs, _, rollout = self._sampling()
        batch = self._train_batch()
        if self._algo == "dqn" and batch and rollout:  # RLlib's DQN trains on one batch after each rollout
            s.setdefault("replay_ratio", batch / (rollout * envs))
        chosen: Settings = {name: s[name] for name in ("algo", "use_rnn") if name in s}
        resolved = ResolvedSettings(chosen, "atari" if self._atari else "discrete") | s
        if rollout and resolved["use_rnn"]:
            logger.info("The rollout follows the sequences' length, since recurrent state is stored once for each.")
        elif rollout:
            s["rollout"] = rollout
        if steps := self._config.count("target_network_update_freq"):
            trained = steps if self._algo == "apex" else steps * resolved["replay_ratio"]
            s["target_update_every"] = max(round(trained / (batch or resolved["batch_size"])), 1)
        if batch:
            self._set_batch(batch, resolved["sequence_length"])
