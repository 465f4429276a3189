# @package _global_
# Chosen by preset=task.
defaults: [auto, _self_]

hparams:
  smoothness: 0.3
  actor_lr: 3e-4

log:
  preset: task
