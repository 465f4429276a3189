# @package _global_
# DrQ-v2 at a size for a CPU, for images of about 32x32. docs/results.md has the scores.
defaults:
  - override /algo: drqv2
  - override /network: default
  - override /hparams: default
  - override /noise: gaussian

algo:
  channels: 16
  strides: [2, 2]
  trunk: 32
  padding: 1  # a wider shift blurs positions in so small an image

network:
  hidden: [128, 128]

hparams:
  gamma: auto
  reward_scale: auto
  batch_size: 64
  actor_lr: 5e-4
  critic_lr: 5e-4
  lr_schedule: linear
  warmup_steps: auto

noise:
  decay_steps: auto

stop_at_return: null

log:
  preset: pixels_small
