"""A control task's plant as the engineer has it, behind the one interface in base.py."""
