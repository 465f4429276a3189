# As network=auto, at half the width.
hidden: [64, 64]
critic_layer_norm: true
normalize_obs: true
