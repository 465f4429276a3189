# @package _global_
# For a control task with any algorithm but apg. The agent only corrects a tuned PID or LQG, so it
# explores gently.
defaults:
  - override /network: small_auto
  - override /hparams: task
  - override /noise: task
