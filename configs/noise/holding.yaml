# Pink noise and repeated random actions, which both decay.
name: holding
sigma: 0.3
final_sigma: 0.02
decay_steps: auto
