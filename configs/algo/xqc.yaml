# @package _global_
# Palenicek et al. (2025), at a size for one CPU core; preset=paper gives the authors' size.
# The values are set here, and not through network= and hparams=, because an environment's file
# tunes those groups for TD3.
algo:
  name: xqc
  critics: 2
  critic_width: 128
  atoms: 51
  initial_alpha: 0.01
  target_entropy: null
  policy_delay: 2
  target_noise: null
  target_noise_clip: null

network:
  hidden: [128, 128, 128]
  activation: relu
  layer_norm: false
  critic_layer_norm: false
  normalize_obs: true

hparams:
  gamma: auto
  tau: 0.01
  batch_size: auto
  buffer_size: 1_000_000
  recency: auto
  actor_lr: auto
  critic_lr: auto
  warmup_steps: auto
  update_every: auto
  updates_per_step: 2
  n_step: auto
  min_q: auto
  reward_scale: auto
  lr_schedule: linear

noise: null
steps: 50_000

eval:
  interim_steps: auto

log:
  preset: auto
