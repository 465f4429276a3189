"""The algorithms. Each update has fixed shapes, works in place and reads nothing on the host."""
