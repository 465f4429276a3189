# rltrain run settings, format 1
algo:
  critics: 2
  _target_: null
  kwargs: {}
  policy_delay: 2
  target_noise: 0.3271037633289326
  target_noise_clip: 0.5
  name: td3
env:
  id: toy_envs:toy/Aim-v0
  kwargs: {}
  max_episode_steps: null
  wrappers: []
  train_kwargs: {}
  train_wrappers: []
  history: 0
  pixels: null
  frames: 1
  action_repeat: 1
  action_low: null
  action_high: null
  success: last
  on_error: stop
  num_envs: 1
  subprocess: false
network:
  hidden:
  - 4
  - 4
  activation: relu
  layer_norm: false
  critic_layer_norm: false
  normalize_obs: false
  actor: null
  critic: null
hparams:
  gamma: 0.99
  tau: 0.013920570522983598
  batch_size: 16
  buffer_size: 1000000
  actor_lr: 0.0012520653814999472
  critic_lr: 0.0026938830192854116
  actor_weight_decay: 0.0
  critic_weight_decay: 0.0
  warmup_steps: 40
  critic_warmup: 0
  update_every: 1
  updates_per_step: 1
  n_step: 1
  reward_scale: 1.0
  lr_schedule: constant
  max_grad_norm: null
  smoothness: 0.0
  cloning: 0.0
noise:
  sigma: 0.24691424506821164
  final_sigma: null
  decay_steps: null
  name: gaussian
replay:
  name: uniform
data:
  path: null
  share: 0.5
  past_actions: true
  observation: null
  action: null
  reward: null
  episode: null
  terminated: null
  truncated: null
  time: null
eval:
  every: 30
  episodes: 1
  seed: 0
  max_steps: 5000
  video: false
  baseline: null
checkpoint:
  every: 50000
  replay_episode: true
  keep_policies: false
log:
  every: 25
  to: []
  notes: null
init_from: null
steps: 60
stop_at_return: null
seed: 0
device: cpu
precision: auto
threads: 1
backend: torch
graphs: true
out: null
jobs: 1
