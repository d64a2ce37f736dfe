sampling:
  ops_per_example_min: 1
  ops_per_example_max: 3
ops: {}
