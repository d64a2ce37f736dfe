# The terminal's own colours. Every role is here; another theme inherits from one and gives only what differs.
# A style has `fg`, `bg` (a name, 0-255 or "#rrggbb"), and any of bold, dim, italic, underline and reverse.
styles:
  text: {}
  quiet: {dim: true}
  border: {fg: darkgray}
  title: {bold: true}
  accent: {fg: cyan}
  key: {fg: cyan, bold: true}
  brand: {fg: cyan, bold: true, reverse: true}
  selection: {fg: cyan, bold: true}
  good: {fg: green}
  warning: {fg: yellow}
  error: {fg: red, bold: true}
  # Words in which the mix differs from the base, and tokens that are trained.
  different: {fg: cyan, underline: true}
  trained: {fg: green, underline: true}
  # A reference's tokens, by their probability.
  likely: {fg: green}
  unsure: {fg: yellow, underline: true}
  unlikely: {fg: red, reverse: true}
  # Curves.
  first: {fg: cyan}
  second: {fg: magenta}
  third: {fg: yellow}
  fourth: {fg: green}
