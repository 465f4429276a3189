# @package _global_
# For small tasks that are learnt in thousands of steps; use with network=small.
hparams:
  actor_lr: 3e-3
  critic_lr: 3e-3
  gamma: 0.98
  warmup_steps: 1_000

log:
  preset: quick
