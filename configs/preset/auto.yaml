# @package _global_
# One set of hyperparameters for every environment, in any units. docs/results.md has the scores.
defaults:
  - override /network: auto
  - override /hparams: auto
  - override /noise: auto

stop_at_return: null  # The policy improves until the learning rate has fully decayed.
