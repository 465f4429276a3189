# @package _global_
# The hyperparameters behind the TD3 paper's curves; use with network=paper.
# The paper's warm-up is 10,000 steps on HalfCheetah and Ant.
hparams:
  actor_lr: 1e-3
  critic_lr: 1e-3
  batch_size: 100
  warmup_steps: 1_000

log:
  preset: td3_paper
