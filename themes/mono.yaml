# No colour, and nothing but ASCII in what the workbench itself draws.
inherits: default
ascii: true
colour: false
styles:
  selection: {reverse: true}
