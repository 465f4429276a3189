"""Commands, messages and exit codes."""
