# @package _global_
# For small tasks with delayed rewards, which 5-step returns propagate faster.
hparams:
  actor_lr: 5e-4
  critic_lr: 1e-3
  n_step: 5
  warmup_steps: 2_000

log:
  preset: long_horizon
