# Chosen by preset=auto: strong pink noise that decays to almost 0.
name: pink
sigma: auto
final_sigma: 0.02
decay_steps: auto
