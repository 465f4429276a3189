# @package _global_
# For a control task without gradients. The agent only corrects a tuned base, so it explores gently.
defaults:
  - override /network: small_auto
  - override /hparams: task
  - override /noise: task
