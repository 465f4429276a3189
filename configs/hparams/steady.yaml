# @package _global_
# For small tasks where TD3 learns and then forgets; use with network=steady.
hparams:
  actor_lr: 3e-4
  critic_lr: 5e-4
  n_step: 3
  warmup_steps: 2_000

log:
  preset: steady
