algo: appo
env: doom_battle
seeds: [101, 102, 103]
train_for_frames: 5M
