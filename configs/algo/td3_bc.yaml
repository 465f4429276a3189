# @package _global_
# Fujimoto and Gu (2021). TD3+BC learns offline from a log, so `steps` counts updates.
algo:
  name: td3_bc
  alpha: auto  # the paper's 2.5 with preset=paper, and 0.1 where rewards are scaled
  critics: 2
network:
  normalize_obs: true
hparams:
  warmup_steps: 0
  buffer_size: 1_000_000
noise: null
data:
  share: 1
