# As network=auto, for easier tasks: a third of its size, with ReLU.
hidden: [64, 64]
critic_layer_norm: true
normalize_obs: true
