# asyncrl train --config examples/pendulum.yaml
# The names are those of the flags. Run it again to resume.
env: Pendulum-v1
experiment: pendulum
train_for_steps: 500K

# IMPACT's reuse: hold 4 batches, train on each 8 times, and keep near the target with an adaptive KL penalty.
circular_buffer_size: 4
num_epochs: 8
kl_target: 0.02
gamma: 0.95
lr_schedule: [[0, 1e-3], [500K, 1e-4]]
