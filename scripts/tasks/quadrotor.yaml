plant: textbook:quadrotor
dt: 0.04
duration: 6
states:
  y: {start: 0}
  z: {start: 0}
  tilt: {start: [-0.05, 0.05]}
  vy: {start: 0}
  vz: {start: 0}
  spin: {start: 0}
inputs:
  left: {min: 0, max: 5, start: 2.384, unit: N}
  right: {min: 0, max: 5, start: 2.384, unit: N}
outputs:
  y: {setpoint: [-1, 1], noise: 0.001, unit: m}
  z: {setpoint: [-1, 1], noise: 0.001, unit: m}
  tilt: {min: -0.7, max: 0.7, noise: 0.001, unit: rad}
disturbances:
  wind: [-0.2, 0.2]
