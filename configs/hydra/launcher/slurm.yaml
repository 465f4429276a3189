# One Slurm job for each run. A job that is preempted or times out is requeued, and resumes.
defaults:
  - submitit_slurm

timeout_min: 240
max_num_timeout: 100
signal_delay_s: 120  # the time that a run has to save its checkpoint before a timeout
cpus_per_task: 1
mem_gb: 4
additional_parameters:
  requeue: true  # also where the site does not requeue by default
