"""Where a run's metrics go: TensorBoard, and the trackers of `log.to`. See base.py."""
