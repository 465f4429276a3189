"""What turns observations into actions: a trained policy, or the user's own law. See base.py."""
