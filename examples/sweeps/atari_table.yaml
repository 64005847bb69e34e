# Eight algorithms on five games, with their published settings, for the 40M frames of RLlib's table.
# That is hours for each trial on a GPU, and days on a CPU. DQN and Ape-X each need about 8 GB.
# asyncrl sweep examples/sweeps/atari_table.yaml
env:
  grid_search: [atari_pong, atari_breakout, atari_beam_rider, atari_qbert, atari_space_invaders]
preset: reference
train_for_frames: 40M
variants:
  IMPALA: {algo: impala}
  IMPALA-LSTM: {algo: impala, use_rnn: true}
  A3C: {algo: a3c}
  A3C-LSTM: {algo: a3c, use_rnn: true}
  A2C: {algo: a2c}
  DQN: {algo: dqn}
  Ape-X: {algo: apex, replay_capacity: 1M}
  PPO: {algo: ppo}
