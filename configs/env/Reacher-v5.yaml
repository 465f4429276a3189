# @package _global_
defaults:
  - override /network: small_normalized
  - override /hparams: short_horizon

env:
  id: Reacher-v5
steps: 60_000
