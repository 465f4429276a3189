"""Plays controllers on plants, and says what that shows. Start reading at rollout.py."""
