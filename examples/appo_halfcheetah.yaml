# pip install '.[mujoco]'
# asyncrl train --config examples/appo_halfcheetah.yaml
env: HalfCheetah-v5
stop_at_score: 6000
train_for_steps: 5M  # the learning rate falls to 0 here
