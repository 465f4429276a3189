"""XQC: agent.py has the update, and networks.py the batch-normalised networks."""
