# Chosen by preset=auto: pink noise and held actions, and almost none of either at the end.
name: holding
sigma: auto
final_sigma: 0.02
decay_steps: auto
