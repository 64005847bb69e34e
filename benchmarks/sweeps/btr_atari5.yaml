algo: btr
env:
  grid_search: [ALE/BattleZone-v5, ALE/DoubleDunk-v5, ALE/NameThisGame-v5, ALE/Phoenix-v5, ALE/Qbert-v5]
seeds: [102]
train_for_frames: 10M
