env: doom_battle
seeds: [11, 12]
train_for_steps: 500K
reward_info: []  # PPO has no guidance by default
variants:
  impact: {algo: appo}
  clipped: {algo: appo, appo_form: clipped}
  ppo: {algo: ppo}
