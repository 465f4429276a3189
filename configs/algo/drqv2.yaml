# @package _global_
# Yarats et al. (2021), with the hyperparameters of their easy tasks. The values are set here, and
# not through network= and hparams=, because an environment's file tunes those groups for vector
# observations.
algo:
  name: drqv2
  critics: 2
  channels: 32
  strides: [2, 1, 1, 1]
  trunk: 50
  padding: 4
  noise_clip: 0.3
  policy_delay: null
  target_noise: null
  target_noise_clip: null

env:
  frames: 3
  action_repeat: 2

network:
  hidden: [1024, 1024]
  layer_norm: false
  normalize_obs: false

hparams:
  gamma: 0.99
  tau: 0.01
  batch_size: 256
  actor_lr: 1e-4
  critic_lr: 1e-4
  warmup_steps: 2_000
  update_every: 2
  n_step: 3

noise:
  sigma: 1.0
  final_sigma: 0.1
  decay_steps: 100_000

log:
  preset: paper
