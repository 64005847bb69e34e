# pip install '.[wandb]'
# WANDB_MODE=offline asyncrl train --config examples/with_wandb.yaml
env: CartPole-v1
train_for_steps: 100K
with_wandb: true
wandb_project: cartpole
