# Every key, with the values of the TD3 authors' code. A group's files hold only the keys that they
# change, and docs/keys.md explains each key. Later entries of the defaults list override earlier
# entries, and the command line overrides them all.
defaults:
  - _self_
  - network: default
  - hparams: default
  - noise: gaussian
  - replay: uniform
  - algo: td3
  - env: Pendulum-v1
  - preset: default
  - optional by_algo: ${preset}_${algo}  # a preset's values for one algorithm
  - tune: null

algo:
  name: td3
  _target_: null
  kwargs: {}
  critics: 2
  policy_delay: 2
  target_noise: 0.2
  target_noise_clip: 0.5

env:
  id: ${hydra:runtime.choices.env}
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
  num_envs: null  # 16 with preset=task, unless the plant is a Gymnasium environment; otherwise 1
  subprocess: false
  plant: null
  output: null
  dt: null
  duration: null
  max_step: null
  states: {}
  inputs: {}
  outputs: {}
  disturbances: {}
  parameters: {}
  spread: null

network:
  hidden: [256, 256]
  activation: relu
  layer_norm: false
  critic_layer_norm: false
  normalize_obs: false
  actor: null
  critic: null

hparams:
  gamma: 0.99
  tau: 0.005
  batch_size: 256
  buffer_size: 1_000_000
  recency: 0.0
  actor_lr: 3e-4
  critic_lr: 3e-4
  actor_weight_decay: 0.0
  critic_weight_decay: 0.0
  warmup_steps: 25_000
  critic_warmup: auto
  update_every: 1
  updates_per_step: 1
  n_step: 1
  min_q: always
  reward_scale: 1.0
  lr_schedule: constant
  final_lr_share: 0.0
  max_grad_norm: null
  tanh_penalty: 0.0
  smoothness: 0.0
  cloning: auto

noise:
  name: gaussian
  sigma: 0.1
  final_sigma: null
  decay_steps: null

replay:
  name: uniform

data:
  path: null
  share: 0.5
  past_actions: auto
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
  every: auto
  episodes: 10
  interim_steps: null
  seed: 0
  max_steps: 5_000
  video: false
  baseline: null

checkpoint:
  every: auto
  replay_episode: true
  keep_policies: false

log:
  every: auto
  to: []
  notes: null
  preset: null
  label: null  # the experiment's name, if one is chosen

init_from: null
steps: null  # 100,000 with preset=auto, 400,000 for a simulated task, and otherwise a million
stop_at_return: null
callbacks: []
seed: 0
device: auto
precision: auto
threads: 1
backend: auto
graphs: true
out: null
jobs: 1
own: {}  # rltrain moves your own top-level keys here.
auto: null  # rltrain fills this in with the keys that were `auto`.
