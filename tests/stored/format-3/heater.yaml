plant: stored_plants:heater
dt: 1
duration: 20
states:
  temp: {start: [20, 40]}
inputs:
  power: {min: 0, max: 100, rate: 20, delay: 1.5, safe: 0, unit: "%"}
outputs:
  temp: {setpoint: [40, 60], noise: 0.02, max: 65, unit: °C}
disturbances:
  draught: [-2, 2]
parameters:
  lag: [3, 4]
