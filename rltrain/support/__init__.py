"""Plumbing that knows nothing of RL: errors, files, processes, signals and the terminal."""
