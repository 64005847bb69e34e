env: atari_pong
seeds: [11]
stop_at_score: 13  # the training score, which the high-epsilon envs lower by several points
train_for_seconds: 2680  # 45 minutes including start-up and the final checkpoint
variants:
  apex: {algo: apex}
  r2d2: {algo: r2d2}
