# pip install '.[mujoco]'
# asyncrl train --config examples/appo_halfcheetah.yaml
env: HalfCheetah-v5
num_envs: 16
rollout: 64
batch_size: 512
num_epochs: 8
circular_buffer_size: 4
gamma: 0.98
gae_lambda: 0.9
learning_rate: 6e-4
initial_stddev: 0.5
train_for_steps: 2M
