"""Builds the parts of a run and drives them. Start reading at loop.py."""
