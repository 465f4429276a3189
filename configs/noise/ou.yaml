# Ornstein-Uhlenbeck noise as in the DDPG paper.
name: ou
sigma: 0.2
theta: 0.15
dt: 1.0
