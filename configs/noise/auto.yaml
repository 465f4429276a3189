# Chosen by preset=auto: wide pink noise that fades out.
name: pink
sigma: auto
final_sigma: 0.02
decay_steps: auto
