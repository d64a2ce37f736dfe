seed_path: /tmp/example/seed.txt
splits:
  train: 0.75
  val: 0.25
  test: 0.0
random_seed: 42
