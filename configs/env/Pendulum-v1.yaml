# @package _global_
defaults:
  - override /network: small
  - override /hparams: quick

env:
  id: Pendulum-v1
steps: 10_000
eval:
  every: 2_000
