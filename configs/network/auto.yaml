# Chosen by preset=auto. Layer norm steadies the critic, but in the actor it costs precision.
hidden: [96, 96, 96]
activation: elu
critic_layer_norm: true
normalize_obs: true
