# Chosen by preset=task.
defaults: [auto, _self_]

sigma: 0.3
