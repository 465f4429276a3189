plant: textbook:tanks
dt: 15
duration: 2400
states:
  h1: {start: 12.44}
  h2: {start: 13.17}
  h3: {start: 4.73}
  h4: {start: 4.99}
inputs:
  v1: {min: 0, max: 10, start: 3.15, unit: V}
  v2: {min: 0, max: 10, start: 3.15, unit: V}
outputs:
  h1: {setpoint: [11.5, 13.5], noise: 0.02, unit: cm}
  h2: {setpoint: [12, 14], noise: 0.02, unit: cm}
disturbances:
  leak: [-0.3, 0.3]
