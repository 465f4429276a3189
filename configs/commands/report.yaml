to: null
metric: eval/return
better: null
x: null
labels: null
ylabel: null
