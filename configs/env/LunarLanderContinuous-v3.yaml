# @package _global_
defaults:
  - override /network: steady
  - override /hparams: steady

env:
  id: LunarLanderContinuous-v3
steps: 300_000
stop_at_return: 240
eval:
  every: 10_000
