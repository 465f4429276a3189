"""Runs an agent's updates on a device. Start reading at learner.py."""
