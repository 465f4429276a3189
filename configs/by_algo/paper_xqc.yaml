# @package _global_
# The authors' hyperparameters, which apply with algo=xqc preset=paper.
algo:
  critic_width: 512
  atoms: 101
  policy_delay: 3

network:
  hidden: [256, 256, 256, 256]
  normalize_obs: false

hparams:
  gamma: 0.995
  tau: 0.005
  batch_size: 256
  actor_lr: 3e-4
  critic_lr: 3e-4
  final_lr_share: 0.1  # The learning rates end at 3e-5.
  warmup_steps: 5_000
  update_every: 1
  n_step: 1
  recency: 0
  min_q: always

log:
  preset: paper

eval:
  interim_steps: null
