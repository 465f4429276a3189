"""Speed: tuned layers, flat parameters and recorded graphs. Knows nothing of RL."""
