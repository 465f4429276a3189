policy: latest
episodes: 100
seed: 1000  # These episodes differ from the evaluation episodes that chose the best policy.
baseline: null
to: null
trace: false
video: false
render: false
jobs: 1
