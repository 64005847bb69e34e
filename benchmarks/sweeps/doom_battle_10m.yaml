env: doom_battle
seeds: [105]
train_for_frames: 10M
variants:
  r2d2: {algo: r2d2}
  impala: {algo: impala}
