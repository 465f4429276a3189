# @package _global_
# For reaching tasks, whose episodes last about 50 steps.
hparams:
  actor_lr: 1e-3
  critic_lr: 1e-3
  gamma: 0.95
  warmup_steps: 1_000

log:
  preset: short_horizon
