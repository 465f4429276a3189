hidden: [128, 128]
layer_norm: true
normalize_obs: true
