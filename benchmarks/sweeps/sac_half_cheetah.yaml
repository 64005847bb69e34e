algo: sac
env: HalfCheetah-v5
seeds: [101]
train_for_seconds: 1180  # 20 minutes including start-up and the final checkpoint
