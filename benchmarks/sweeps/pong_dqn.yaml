env: atari_pong
seeds: [11]
stop_at_score: 17  # past the target, since the mean of the 30 episodes that are scored can be two points out
train_for_seconds: 2680  # 45 minutes with start-up and the last save
variants:
  dqn: {algo: dqn}
  rainbow: {algo: rainbow}
