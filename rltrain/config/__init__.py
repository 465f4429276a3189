"""The settings, and how YAML becomes checked settings. Nothing here needs torch."""
