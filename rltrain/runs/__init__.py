"""A run's folder: its versioned files, their upgrades, and where its metrics go."""
