env: atari_pong
seeds: [11]
stop_at_score: 13  # of training, where the envs with the highest epsilons pull the mean several points down
train_for_seconds: 2680  # 45 minutes with start-up and the last save
variants:
  apex: {algo: apex}
  r2d2: {algo: r2d2}
