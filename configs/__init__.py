"""The YAML files, installed as `rltrain.configs`."""
