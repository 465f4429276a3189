# @package _global_
# Stands for preset=auto, unless the environment has a file or is one of Gymnasium's MuJoCo tasks.
# rltrain/config/composing/presets.py decides that.
