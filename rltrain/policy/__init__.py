"""Turns raw observations into actions that an environment accepts. Start reading at policy.py."""
