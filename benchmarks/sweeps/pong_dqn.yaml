env: atari_pong
seeds: [11]
stop_at_score: 17  # above the pass threshold, because a 30-episode evaluation can be off by two points
train_for_seconds: 2680  # 45 minutes including start-up and the final checkpoint
variants:
  dqn: {algo: dqn}
  rainbow: {algo: rainbow}
