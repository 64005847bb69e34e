env: HalfCheetah-v5
seeds: [11, 12]
train_for_steps: 1M
variants:
  impact: {algo: appo}
  clipped: {algo: appo, appo_form: clipped}
  ppo: {algo: ppo}
