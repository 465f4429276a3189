# The networks of the TD3 authors' current code. The values are in train.yaml.
