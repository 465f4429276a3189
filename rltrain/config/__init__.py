"""From YAML and the command line to the frozen dataclasses in `rltrain.settings`."""
