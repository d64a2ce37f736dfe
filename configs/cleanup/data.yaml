seed_path: seed.txt # 420 clean sentences, model-written
splits: {train: 0.85, val: 0.075, test: 0.075}
random_seed: 42
