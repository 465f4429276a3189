# For reaching tasks, whose episodes last about 50 steps.
actor_lr: 1e-3
critic_lr: 1e-3
gamma: 0.95
warmup_steps: 1_000
