algo: appo
env: doom_battle
reward_info: []
seeds: [11, 12, 13]
train_for_seconds: 880  # 15 minutes including start-up and the final checkpoint
