# @package _global_
defaults:
  - override /network: small_auto
  - override /hparams: auto
  - override /noise: auto

env:
  id: Pendulum-v1
steps: 15_000
