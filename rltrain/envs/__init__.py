"""The boundary. Inside it, observations are flat float32 vectors and actions lie in [-1, 1]."""
