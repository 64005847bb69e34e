# asyncrl sweep examples/sweeps/learning_rates.yaml
# asyncrl report train_dir/learning_rates --out report.html
env: CartPole-v1
train_for_steps: 200K
learning_rate:
  grid_search: [3e-4, 1e-3]
seeds: [0, 1]
