# @package _global_
# For offline training on a log that has no environment.
env:
  id: none
eval:
  episodes: 0
