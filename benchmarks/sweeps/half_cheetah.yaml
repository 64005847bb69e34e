algo: appo
env: HalfCheetah-v5
seeds: [12]
train_for_seconds: 1780  # 30 minutes including start-up and the final checkpoint
