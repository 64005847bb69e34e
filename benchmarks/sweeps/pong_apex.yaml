env: atari_pong
seeds: [11]
stop_at_score: 15
train_for_seconds: 2680  # 45 minutes with start-up and the last save
variants:
  apex: {algo: apex}
  r2d2: {algo: r2d2}
