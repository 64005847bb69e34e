algo: btr
env: ALE/BeamRider-v5
seeds: [102]
train_for_frames: 10M
