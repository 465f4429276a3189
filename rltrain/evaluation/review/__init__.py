"""What a design review asks of a task's controller: the figures, and plots of its signals."""
