"""Transitions: how steps become them, the replay that holds them, and the readers of logs."""
