# Chosen by preset=auto: pink noise and repeated random actions, which both fade out.
name: holding
sigma: auto
final_sigma: 0.02
decay_steps: auto
