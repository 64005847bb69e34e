# An experiment in RLlib's form.
# asyncrl sweep examples/sweeps/rllib.yaml
cartpole-appo:
  run: APPO
  env: CartPole-v1
  stop:
    episode_reward_mean: 400
    timesteps_total: 500000
  config:
    num_workers: 2
    num_envs_per_worker: 16
    rollout_fragment_length: 32
    train_batch_size: 512
    lr:
      grid_search: [0.0005, 0.001]
