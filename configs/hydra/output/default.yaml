# @package hydra
# This replaces Hydra's own file, so that run.dir, sweep.dir and sweep.subdir are set only by you.
job:
  name: rltrain
