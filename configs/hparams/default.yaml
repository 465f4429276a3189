# @package _global_
# The hyperparameters of the TD3 authors' current code. The values are in train.yaml.
hparams: {}

log:
  preset: paper
