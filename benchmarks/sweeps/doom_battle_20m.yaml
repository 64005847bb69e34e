algo: appo
env: doom_battle
seeds: [104]
train_for_frames: 20M
