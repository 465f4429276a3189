# Joins a Ray cluster that is already up; hydra/launcher=ray starts one on this machine instead.
defaults:
  - ray

ray:
  init:
    address: auto
    object_store_memory: null  # the launcher's default is refused when joining a cluster
  remote:
    num_cpus: 1
    max_retries: 3  # a run whose node is lost resumes on another
