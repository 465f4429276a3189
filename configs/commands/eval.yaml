policy: latest
episodes: 100
seed: 1000  # not the seeds that chose the best policy
video: false
