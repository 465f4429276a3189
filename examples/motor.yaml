plant: equations:motor
dt: 0.02
duration: 3
states:
  angle: {start: 0}
  speed: {start: 0}
inputs:
  volts: {min: -12, max: 12, delay: 0.04, safe: 0, unit: V}
outputs:
  angle: {setpoint: [-90, 90], noise: 0.3, unit: °}
disturbances:
  load: [-0.15, 0.15]
parameters:
  inertia: 0.02
