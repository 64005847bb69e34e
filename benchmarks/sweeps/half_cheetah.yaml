algo: appo
env: HalfCheetah-v5
seeds: [12]
train_for_seconds: 1780  # 30 minutes with start-up and the last save
