# @package _global_
# A search space for TD3: DDPG's space, plus the policy delay and the target policy smoothing.
defaults:
  - search
  - override /algo: td3
  - override /hydra/sweeper: optuna
  - _self_

hydra:
  sweeper:
    params:
      algo.policy_delay: choice(1, 2, 3)
      algo.target_noise: interval(0.05, 0.4)
