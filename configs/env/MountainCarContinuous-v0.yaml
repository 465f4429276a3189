# @package _global_
defaults:
  - override /network: small_normalized
  - override /hparams: long_horizon
  - override /noise: bold

env:
  id: MountainCarContinuous-v0
steps: 30_000
