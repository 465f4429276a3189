# @package _global_
# For a control task without gradients. The agent only corrects a PID, so it explores gently.
defaults:
  - override /network: small_auto
  - override /hparams: auto
  - override /noise: auto

noise:
  sigma: 0.3
hparams:
  smoothness: 0.3
  actor_lr: 3e-4
