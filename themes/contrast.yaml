# High contrast: bright on black, and nothing faint.
inherits: default
styles:
  text: {fg: white, bg: black}
  quiet: {fg: white}
  border: {fg: white}
  accent: {fg: lightcyan, bold: true}
  key: {fg: lightyellow, bold: true}
  brand: {fg: lightyellow, bold: true, reverse: true}
  selection: {fg: lightyellow, bold: true, reverse: true}
  good: {fg: lightgreen, bold: true}
  warning: {fg: lightyellow, bold: true}
  error: {fg: lightred, bold: true, reverse: true}
  different: {fg: lightcyan, bold: true, underline: true}
  trained: {fg: lightgreen, bold: true, underline: true}
  likely: {fg: lightgreen}
  unsure: {fg: lightyellow, underline: true}
  unlikely: {fg: lightred, reverse: true}
  first: {fg: lightcyan}
  second: {fg: lightmagenta}
  third: {fg: lightyellow}
  fourth: {fg: lightgreen}
