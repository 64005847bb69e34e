# One task of each kind that played no part in choosing the defaults.
algo: appo
seeds: [11]
variants:  # the times leave room for start-up and the last save
  acrobot: {env: Acrobot-v1, train_for_seconds: 100}
  double_pendulum: {env: InvertedDoublePendulum-v5, train_for_seconds: 280}
  boxing: {env: atari_boxing, train_for_seconds: 580}
  defend_the_center: {env: doom_defend_the_center, train_for_seconds: 280}
