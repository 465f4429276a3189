# rltrain run settings, format 1
algo:
  critics: 2
  _target_: null
  kwargs: {}
  policy_delay: 2
  target_noise: 0.1
  target_noise_clip: 0.25
  name: td3
env:
  id: heater.yaml
  kwargs: {}
  max_episode_steps: null
  wrappers: []
  train_kwargs: {}
  train_wrappers: []
  history: 0
  critic_only: []
  keep_info: []
  pixels: null
  frames: 1
  action_repeat: 1
  action_low: null
  action_high: null
  success: last
  on_error: stop
  num_envs: 4
  subprocess: false
  plant: stored_plants:heater
  output: null
  dt: 1.0
  duration: 20.0
  states:
    temp:
      start:
      - 20
      - 40
  inputs:
    power:
      min: 0
      max: 100
      rate: 20
      delay: 1.5
      safe: 0
      unit: '%'
  outputs:
    temp:
      setpoint:
      - 40
      - 60
      noise: 0.02
      max: 65
      unit: °C
  disturbances:
    draught:
    - -2
    - 2
  parameters:
    lag:
    - 3
    - 4
  spread: null
network:
  hidden:
  - 4
  - 4
  activation: relu
  layer_norm: false
  critic_layer_norm: true
  normalize_obs: true
  actor: null
  critic: null
hparams:
  gamma: 0.95
  tau: 0.02
  batch_size: 16
  buffer_size: 10000
  actor_lr: 0.0003
  critic_lr: 0.002
  actor_weight_decay: 0.0
  critic_weight_decay: 0.0
  warmup_steps: 40
  critic_warmup: 0
  update_every: 1
  updates_per_step: 1
  n_step: 3
  reward_scale: auto
  lr_schedule: linear
  max_grad_norm: null
  smoothness: 0.3
  cloning: 0.0
noise:
  sigma: 0.3
  final_sigma: 0.02
  decay_steps: 80
  name: pink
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
  next_observation: null
  missing: []
  encoding: null
eval:
  every: 50
  episodes: 2
  seed: 0
  max_steps: 5000
  video: false
  baseline: pid
checkpoint:
  every: 50000
  replay_episode: true
  keep_policies: false
log:
  every: 25
  to: []
  notes: null
  label: null
init_from: null
steps: 120
stop_at_return: null
seed: 0
device: auto
precision: auto
threads: 1
backend: auto
graphs: true
out: null
jobs: 1
