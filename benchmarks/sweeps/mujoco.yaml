algo: appo
env: {grid_search: [Hopper-v5, Walker2d-v5, Ant-v5]}
seeds: [101, 102, 103]
train_for_seconds: 590  # 10 minutes including start-up and the final checkpoint
