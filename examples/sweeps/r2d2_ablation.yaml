# What each part of R2D2 is worth on Pong that is blank half the time.
# asyncrl sweep examples/sweeps/r2d2_ablation.yaml
algo: r2d2
env: atari_pong_flicker
train_for_steps: 2M
replay_capacity: 200K
seeds: 3
variants:
  whole: {}
  no_burn_in: {burn_in: 0}
  no_stored_state: {stored_state: false}
  no_priorities: {prioritized: false}
  no_rescaling: {value_rescaling: false}
  no_memory: {use_rnn: false, match_rnn_parameters: true}
