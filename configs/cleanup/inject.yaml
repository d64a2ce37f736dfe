# How a clean sentence becomes what was dictated. The Data view follows this file.
sampling:
  ops_per_example_min: 1
  ops_per_example_max: 3
ops:
  filler: 4
  repetition: 2
  false_start: 1
  stutter: 1
  self_correction: 1
  drop_punctuation: {always: true}
  lowercase: {always: true}
