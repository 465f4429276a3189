# docs/sweeps.md explains these keys.
_target_: rltrain.sweep.tuner.Tuner
n_trials: 20
seeds: 1
prune: false
storage: null
study_name: null
params: null
