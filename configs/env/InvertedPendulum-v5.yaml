# @package _global_
defaults:
  - override /network: small_normalized
  - override /hparams: long_horizon

env:
  id: InvertedPendulum-v5
steps: 30_000
