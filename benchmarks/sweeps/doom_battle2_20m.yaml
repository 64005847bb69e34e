algo: appo
env: doom_battle2
seeds: [104]
train_for_frames: 20M
