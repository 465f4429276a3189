"""Works on a task's closed loop as an engineer would: step tests, a tuned PID, and margins."""
