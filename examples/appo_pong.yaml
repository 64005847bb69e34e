# asyncrl train --config examples/appo_pong.yaml
env: atari_pong
num_envs: 32
rollout: 16
batch_size: 256
num_epochs: 3
circular_buffer_size: 2
lr_schedule: [[0, 8e-4], [1_070_000, 8e-4], [1_100_000, 2e-4]]
max_grad_norm: 1
gae_lambda: 0.9
stop_at_score: 18
train_for_steps: 5M
