# A search with Optuna: pip install '.[search]' box2d
env: LunarLander-v3
train_for_steps: 200K
trials: 20
learning_rate: {loguniform: [3e-4, 1e-2]}
gamma: {uniform: [0.98, 0.999]}
num_epochs: {choice: [2, 4, 8]}
