plant: column:COLUMN
dt: 1
duration: 200
inputs:
  reflux: {min: -0.5, max: 0.5, unit: lb/min}
  steam: {min: -0.5, max: 0.5, unit: lb/min}
outputs:
  top: {setpoint: [-1, 1], noise: 0.01, unit: wt%}
  bottom: {setpoint: [-1, 1], noise: 0.01, unit: wt%}
disturbances:
  feed: [-0.3, 0.3]
