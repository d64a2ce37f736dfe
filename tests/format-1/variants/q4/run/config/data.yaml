seed_path: null
splits:
  train: 0.8
  val: 0.1
  test: 0.1
random_seed: 42
