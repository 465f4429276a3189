# @package _global_
defaults:
  - search
  - override /algo: ddpg
  - override /hydra/sweeper: optuna
