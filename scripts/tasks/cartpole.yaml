plant: textbook:cartpole
dt: 0.02
duration: 10
states:
  position: {start: 0}
  speed: {start: 0}
  angle: {start: [-0.05, 0.05]}
  spin: {start: 0}
inputs:
  force: {min: -10, max: 10, safe: 0, unit: N}
outputs:
  position: {setpoint: [-0.5, 0.5], noise: 0.0005, unit: m}
  angle: {min: -0.35, max: 0.35, noise: 0.001, unit: rad}
disturbances:
  push: [-0.2, 0.2]
