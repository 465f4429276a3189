# Fujimoto, van Hoof and Meger (2018). The values are in train.yaml.
name: td3
