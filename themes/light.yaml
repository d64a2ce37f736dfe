inherits: default
styles:
  text: {fg: "#262b36", bg: "#fbfaf7"}
  quiet: {fg: "#697183"}
  border: {fg: "#b4b9c4"}
  title: {fg: "#10131a", bold: true}
  accent: {fg: "#0b62c4"}
  key: {fg: "#0b62c4", bold: true}
  brand: {fg: "#fbfaf7", bg: "#0b62c4", bold: true}
  selection: {fg: "#10131a", bg: "#dde8f7", bold: true}
  good: {fg: "#187a35"}
  warning: {fg: "#96600a"}
  error: {fg: "#c0222f", bold: true}
  different: {fg: "#0b62c4", underline: true}
  trained: {fg: "#187a35", bg: "#e2f3e4", underline: true}
  likely: {fg: "#187a35"}
  unsure: {fg: "#96600a", underline: true}
  unlikely: {fg: "#c0222f", reverse: true}
  first: {fg: "#0b62c4"}
  second: {fg: "#a12bb5"}
  third: {fg: "#96600a"}
  fourth: {fg: "#187a35"}
