# One held-out task per env family: none was used to choose the defaults.
algo: appo
seeds: [11]
variants:  # the times allow for start-up and the final checkpoint
  acrobot: {env: Acrobot-v1, train_for_seconds: 100}
  double_pendulum: {env: InvertedDoublePendulum-v5, train_for_seconds: 280}
  boxing: {env: atari_boxing, train_for_seconds: 580}
  defend_the_center: {env: doom_defend_the_center, train_for_seconds: 280}
