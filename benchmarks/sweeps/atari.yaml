algo: appo
env:
  grid_search: [atari_breakout, atari_beam_rider, atari_qbert, atari_space_invaders]
seeds: [11]
train_for_seconds: 1180  # 20 minutes including start-up and the final checkpoint
