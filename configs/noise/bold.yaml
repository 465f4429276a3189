# Strong pink noise that decays, for tasks where only sustained actions find the reward.
name: pink
sigma: 1.0
final_sigma: 0.3
decay_steps: 30_000
