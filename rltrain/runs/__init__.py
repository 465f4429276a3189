"""The run folder: its lock, settings, summary, curves and results."""
