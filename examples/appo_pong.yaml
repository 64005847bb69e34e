# asyncrl train --config examples/appo_pong.yaml
env: atari_pong
stop_at_score: 18
train_for_steps: 3M  # the learning rate falls to 0 here
