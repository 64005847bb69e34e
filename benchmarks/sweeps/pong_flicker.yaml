env: atari_pong_flicker
algo: r2d2
seeds: [11]
train_for_seconds: 2680  # 45 minutes including start-up and the final checkpoint
variants:
  lstm: {}
  feed_forward: {use_rnn: false}
