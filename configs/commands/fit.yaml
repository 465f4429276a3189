inputs: []
outputs: []
to: model
dt: null
seed: 0
