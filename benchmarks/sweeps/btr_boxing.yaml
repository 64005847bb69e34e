algo: btr
env: ALE/Boxing-v5
seeds: [102]
train_for_frames: 10M
