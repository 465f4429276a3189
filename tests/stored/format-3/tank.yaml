plant: stored_plants:Tank
inputs:
  valve: {}
outputs:
  level: {at: 1, setpoint: {at: 0}}
