# Chosen by preset=task.
name: pink
sigma: 0.3
final_sigma: 0.02
decay_steps: auto
