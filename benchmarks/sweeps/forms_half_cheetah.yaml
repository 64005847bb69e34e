env: HalfCheetah-v5
seeds: [12, 13]
train_for_steps: 1M
variants:
  impact: {algo: appo}
  clipped: {algo: appo, appo_form: clipped}
  ppo: {algo: ppo}
