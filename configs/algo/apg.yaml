# @package _global_
# Analytic policy gradients: backpropagation through the model of a task file's plant.
# `steps` counts updates.
algo:
  name: apg
  critics: null
  policy_delay: null
  target_noise: null
  target_noise_clip: null
network:
  hidden: [16, 16]
  activation: tanh
  normalize_obs: true
hparams:
  batch_size: 64  # An update simulates this many closed loops.
  actor_lr: 1e-2
  lr_schedule: linear
  max_grad_norm: 1.0
  warmup_steps: 0
noise: null
eval:
  every: 30
log:
  every: 5
  preset: null
checkpoint:
  every: 100
steps: 300
