# A smaller network=auto with ReLU, for easier tasks.
hidden: [64, 64]
critic_layer_norm: true
normalize_obs: true
