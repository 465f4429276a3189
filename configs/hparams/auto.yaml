# @package _global_
# Chosen by preset=auto. docs/keys.md says what each "auto" becomes.
hparams:
  gamma: auto
  n_step: auto
  warmup_steps: auto
  buffer_size: auto
  recency: auto
  min_q: auto
  tanh_penalty: auto
  reward_scale: auto
  batch_size: auto
  update_every: auto
  updates_per_step: auto
  tau: 0.02
  actor_lr: auto
  critic_lr: auto
  lr_schedule: linear

# These keys are set here, and not in the preset's own file, so that algo=ddpg overrides them.
algo:
  target_noise: 0.1
  target_noise_clip: 0.25

eval:
  interim_steps: auto

log:
  preset: auto
