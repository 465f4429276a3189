policy: latest
episodes: 100
seed: 5000  # These episodes differ from those that score a policy.
noise: 0.0
to: null
