# @package _global_
# Stands for preset=auto, unless the environment has a file in env/ or is one of Gymnasium's MuJoCo
# tasks. rltrain/config/compose.py has the full rule.
