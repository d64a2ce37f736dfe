seed_path: seed.txt
splits: {train: 0.75, val: 0.25}
