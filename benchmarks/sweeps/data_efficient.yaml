env: atari_space_invaders
seeds: [11]
train_for_steps: 100K
variants:
  rainbow: {algo: rainbow, preset: data_efficient}
  dqn: {algo: dqn}
