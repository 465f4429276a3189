# Chosen by preset=auto: long pushes, wide in a few episodes, and almost none at the end.
name: uneven
sigma: auto
final_sigma: 0.02
decay_steps: auto
