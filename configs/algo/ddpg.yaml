# Lillicrap et al. (2016): TD3 with one critic, no policy delay and no target policy smoothing.
name: ddpg
critics: 1
policy_delay: 1
target_noise: 0.0
