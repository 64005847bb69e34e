env: atari_pong_flicker
seeds: [11]
train_for_seconds: 2680  # 45 minutes with start-up and the last save
variants:
  drqn: {algo: drqn}
  double_dqn: {algo: double_dqn}
