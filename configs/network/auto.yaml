# Chosen by preset=auto. Layer norm stabilises the critics, but would make the actor less precise.
hidden: [96, 96, 96]
activation: elu
critic_layer_norm: true
normalize_obs: true
