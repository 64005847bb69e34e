algo: appo
env: atari_pong
seeds: [11, 12, 13]
stop_at_score: 18
train_for_seconds: 1480  # 25 minutes including start-up and the final checkpoint
