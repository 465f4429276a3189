# @package _global_
# One setting for every task, whatever its units. docs/results.md has what it scores.
defaults:
  - override /network: auto
  - override /hparams: auto
  - override /noise: auto

stop_at_return: null  # The falling learning rate does its best work at the end.
