"""What can be set, and how YAML becomes checked settings. It runs no plant and needs no torch."""
