algo: appo
env: doom_battle
reward_info: []
seeds: [14]
train_for_seconds: 3580  # an hour including start-up and the final checkpoint
