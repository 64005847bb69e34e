# pip install '.[mujoco]'
# asyncrl train --config examples/appo_halfcheetah.yaml
env: HalfCheetah-v5
num_envs: 16
rollout: 64
batch_size: 256
num_epochs: 6
circular_buffer_size: 4
gamma: 0.98
gae_lambda: 0.9
encoder_mlp_layers: [128, 128]
nonlinearity: relu
learning_rate: 3e-4
initial_stddev: 0.25
exploration_loss_coeff: 0.003
train_for_steps: 1M
