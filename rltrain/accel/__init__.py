"""Speed: tuned layers, flat parameters and CUDA graphs. Knows nothing of RL."""
