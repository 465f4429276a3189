# rltrain run settings, format 1
algo:
  _target_: null
  kwargs: {}
  name: apg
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
  num_envs: 1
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
  activation: tanh
  layer_norm: false
  critic_layer_norm: false
  normalize_obs: true
  actor: null
  critic: null
hparams:
  gamma: 0.99
  tau: 0.005
  batch_size: 8
  buffer_size: 1000000
  actor_lr: 0.01
  critic_lr: 0.0003
  actor_weight_decay: 0.0
  critic_weight_decay: 0.0
  warmup_steps: 0
  critic_warmup: 0
  update_every: 1
  updates_per_step: 1
  n_step: 1
  reward_scale: 1.0
  lr_schedule: linear
  max_grad_norm: 1.0
  smoothness: 0.0
  cloning: 0.0
noise: null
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
  every: 5
  episodes: 2
  seed: 0
  max_steps: 5000
  video: false
  baseline: pid
checkpoint:
  every: 100
  replay_episode: true
  keep_policies: false
log:
  every: 5
  to: []
  notes: null
  label: null
init_from: null
steps: 12
stop_at_return: null
seed: 0
device: auto
precision: auto
threads: 1
backend: auto
graphs: true
out: null
jobs: 1
