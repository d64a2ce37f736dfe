inherits: default
styles:
  text: {fg: "#d5dae3", bg: "#14171f"}
  quiet: {fg: "#8791a5"}
  border: {fg: "#3d4559"}
  title: {fg: "#f2f4f8", bold: true}
  accent: {fg: "#6cb8ff"}
  key: {fg: "#6cb8ff", bold: true}
  brand: {fg: "#14171f", bg: "#6cb8ff", bold: true}
  selection: {fg: "#ffffff", bg: "#27334a", bold: true}
  good: {fg: "#86d993"}
  warning: {fg: "#f0c36a"}
  error: {fg: "#ff7b86", bold: true}
  different: {fg: "#6cb8ff", underline: true}
  trained: {fg: "#86d993", bg: "#1c2f27", underline: true}
  likely: {fg: "#86d993"}
  unsure: {fg: "#f0c36a", underline: true}
  unlikely: {fg: "#ff7b86", reverse: true}
  first: {fg: "#6cb8ff"}
  second: {fg: "#e097f2"}
  third: {fg: "#f0c36a"}
  fourth: {fg: "#86d993"}
