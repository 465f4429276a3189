# Wide pink noise that narrows, for tasks where only long pushes find the reward.
name: pink
sigma: 1.0
final_sigma: 0.3
decay_steps: 30_000
