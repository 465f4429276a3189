# @package _global_
# The TD3 author's current code. The values are in train.yaml.
hparams: {}

log:
  preset: paper
