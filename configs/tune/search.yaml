# @package _global_
# The search space that tune=td3 and tune=ddpg share. A key that you set on the command line is not
# searched.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      hparams.actor_lr: tag(log, interval(1e-4, 1e-2))
      hparams.critic_lr: tag(log, interval(1e-4, 1e-2))
      hparams.tau: tag(log, interval(0.002, 0.05))
      hparams.gamma: choice(0.95, 0.98, 0.99)
      noise.sigma: interval(0.05, 0.5)
