# @package _global_
# Fujimoto et al. (2023).
defaults:
  - override /replay: lap

algo:
  name: td7
  embedding: 256
  encoder_lr: 3e-4
  critic_activation: elu
  target_every: 250
  policy_checkpoints: true
  checkpoint_episodes: 20
  checkpoint_after: 750_000
  checkpoint_reset: 0.9

hparams:
  tau: 1.0  # The targets are hard copies.
