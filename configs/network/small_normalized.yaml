hidden: [64, 64]
normalize_obs: true
