# @package _global_
defaults:
  - override /network: small_normalized
  - override /hparams: long_horizon

env:
  id: LunarLanderContinuous-v3
steps: 150_000
