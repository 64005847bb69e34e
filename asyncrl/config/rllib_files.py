"""Recognises RLlib's two forms of file. `asyncrl.experiments.sweeps.rllib` translates them."""

from typing import Any

from asyncrl.config.fields import canonical, settings_of
from asyncrl.config.settings import Config

_ONLY_RLLIB = {
    *("framework", "use_pytorch", "num_gpus", "num_learners", "num_env_runners", "num_rollout_workers"),
    *("env_config", "model", "model_config", "exploration_config", "replay_buffer_config", "observation_filter"),
    *("train_batch_size", "train_batch_size_per_learner", "sample_batch_size", "rollout_fragment_length"),
    *("sgd_minibatch_size", "num_sgd_iter", "clip_param", "entropy_coeff", "vf_loss_coeff", "grad_clip", "opt_type"),
    *("target_network_update_freq", "timesteps_per_iteration", "prioritized_replay", "hiddens", "batch_mode"),
}
_IN_BOTH = {
    *("env", "seed", "gamma", "num_workers", "num_envs_per_worker", "num_epochs", "lr_schedule", "optimizer"),
    *("use_kl_loss", "kl_target", "double_q", "dueling", "noisy", "n_step", "num_atoms", "v_min", "v_max", "burn_in"),
}


def is_flat_config(entries: list[tuple[str, Any]]) -> bool:
    """Whether the file is one trial's `config` as Tune saves it: some names are RLlib's, and none only asyncrl's."""
    names = {canonical(key) for key, _ in entries}
    only_asyncrl = {*settings_of(Config), "seeds", "trials", "variants"} - _IN_BOTH
    return bool(names & _ONLY_RLLIB) and not names & only_asyncrl


def is_experiment_file(entries: list[tuple[str, Any]]) -> bool:
    """Whether the file has the form `name: {run, env, stop, config}`."""
    free_form = ("env_kwargs", "algo_kwargs", "encoder_kwargs", "variants", "env_config")
    sections = (value for key, value in entries if canonical(key) not in free_form)
    return any(isinstance(section, dict) and section.keys() & {"run", "stop", "config"} for section in sections)
