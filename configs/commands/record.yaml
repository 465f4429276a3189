policy: latest
episodes: 100
seed: 5000  # These episodes differ from the evaluation episodes.
noise: 0.0
to: null
