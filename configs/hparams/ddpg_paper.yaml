# @package _global_
# The DDPG paper's hyperparameters; use with network=paper noise=ou.
hparams:
  actor_lr: 1e-4
  critic_lr: 1e-3
  critic_weight_decay: 1e-2
  tau: 0.001
  batch_size: 64

log:
  preset: ddpg_paper
