# @package _global_
# Stands for preset=auto, unless the environment has a file or is one of Gymnasium's MuJoCo tasks.
# rltrain/config/compose.py decides that.
