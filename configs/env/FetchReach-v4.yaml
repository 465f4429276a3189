# @package _global_
defaults:
  - override /network: small_normalized
  - override /hparams: short_horizon

env:
  id: FetchReach-v4
steps: 15_000
