plant: equations:kiln
dt: 5
duration: 800
states:
  temperature: {start: 100}
  flame: {start: 100}
inputs:
  gas: {min: 0, max: 100, start: 50, safe: 0, delay: [10, 15], unit: "%"}
outputs:
  temperature:
    setpoint: [85, 125]
    ramp: 0.1                # °C a second
    delay: 5
    noise: 0.15
    sensor: [-20, 400]
    require: {overshoot: 10}
    unit: °C
disturbances:
  feed: {range: [2, 8], measured: true, noise: 0.05, unit: t/h}
