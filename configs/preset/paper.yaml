# @package _global_
# The authors' hyperparameters, which override an environment's file. The values are in train.yaml.
defaults:
  - override /network: default
  - override /hparams: default
  - override /noise: gaussian

steps: 1_000_000
stop_at_return: null
