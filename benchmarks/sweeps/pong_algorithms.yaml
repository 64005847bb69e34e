env: atari_pong
seeds: [11]
stop_at_score: 15
train_for_seconds: 2680  # 45 minutes with start-up and the last save
variants:
  impala: {algo: impala}
  impala_lstm: {algo: impala, use_rnn: true, rnn_type: lstm}
  ppo: {algo: ppo}
  a2c: {algo: a2c}
  a3c: {algo: a3c}
  dqn: {algo: dqn}
  apex: {algo: apex}
  rainbow: {algo: rainbow}
  r2d2: {algo: r2d2}
