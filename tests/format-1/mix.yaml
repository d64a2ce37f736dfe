adapters:
  first:
    path: ./runs/first
    scale: 0.8
    scales: {"*.mlp.*": 0.5}
