# Eberhard et al. (2023).
name: pink
sigma: 0.3
