# @package _global_
# Haarnoja et al. (2018). SAC has no target policy smoothing, and its actor samples its own noise.
algo:
  name: sac
  critics: 2
  initial_alpha: 1.0
  target_entropy: null
  policy_delay: 1
  target_noise: null
  target_noise_clip: null
noise: null
