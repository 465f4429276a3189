"""Plays controllers in environments, and reports their scores. Start reading at rollout.py."""
