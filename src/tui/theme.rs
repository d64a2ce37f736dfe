//! Themes, which give a style to each role that text can have.
//!
//! A theme is a YAML file that may inherit from another, and in the end from `default`. Its colours are reduced to
//! those that the terminal supports when it is loaded.

use std::{
    collections::HashMap,
    ops::Index,
    path::{Path, PathBuf},
};

use anstyle::{Ansi256Color, RgbColor};
use ratatui::{
    buffer::Buffer,
    style::{Color, Modifier, Style},
};
use serde::Deserialize;

use crate::{
    config::Source,
    error::{Result, bail, input_error},
    files::resolve,
    text::{list, quote},
};

/// The name and the YAML text of each theme that is compiled in.
pub const BUILT_IN_THEMES: [(&str, &str); 5] = [
    ("default", include_str!("../../themes/default.yaml")),
    ("dark", include_str!("../../themes/dark.yaml")),
    ("light", include_str!("../../themes/light.yaml")),
    ("contrast", include_str!("../../themes/contrast.yaml")),
    ("mono", include_str!("../../themes/mono.yaml")),
];
const MAX_INHERITANCE_DEPTH: usize = 8;

/// What a piece of text is for. Views choose roles, and never colours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Text,
    Quiet,
    Border,
    Title,
    Accent,
    Key,
    Brand,
    Selection,
    Good,
    Warning,
    Error,
    /// Words of the mix's reply that are not in the base model's.
    Different,
    /// Tokens that count towards the loss.
    Trained,
    /// This and the next two shade a token by its probability, from high to low.
    Likely,
    Unsure,
    Unlikely,
    /// This and the next three tell the curves of a chart apart.
    First,
    Second,
    Third,
    Fourth,
}

/// A theme file as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ThemeFile {
    inherits: Option<String>,
    ascii: Option<bool>,
    colour: Option<bool>,
    #[serde(default, deserialize_with = "crate::config::by_name")]
    styles: indexmap::IndexMap<Role, StyleSpec>,
}

/// One role's style, as it is written in a theme file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StyleSpec {
    fg: Option<ColourSpec>,
    bg: Option<ColourSpec>,
    bold: bool,
    dim: bool,
    italic: bool,
    underline: bool,
    reverse: bool,
}

/// A colour as it is written in a theme file: a name, a number up to 255, or `#rrggbb`.
#[derive(Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct ColourSpec(Color);

impl TryFrom<serde_json::Value> for ColourSpec {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let text = crate::config::show(&value);
        match text.parse() {
            Ok(colour) => Ok(Self(colour)),
            Err(_) => Err(format!("{} is not a colour's name, a number to 255, or \"#rrggbb\"", quote(&text))),
        }
    }
}

/// How many colours a terminal can show: none, 16, 256 or 24 bits' worth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColourDepth {
    None,
    Sixteen,
    Indexed,
    True,
}

impl ColourDepth {
    /// Reads the depth from `NO_COLOR`, `COLORTERM` and `TERM`.
    fn of_terminal() -> Self {
        let no_color = std::env::var("NO_COLOR").unwrap_or_default();
        let colorterm = std::env::var("COLORTERM").unwrap_or_default();
        let term = std::env::var("TERM").unwrap_or_default();

        if !no_color.is_empty() || term == "dumb" || term.starts_with("vt") {
            Self::None
        } else if colorterm == "truecolor" || colorterm == "24bit" {
            Self::True
        } else if term.contains("256") || term.contains("kitty") || term.contains("direct") {
            Self::Indexed
        } else {
            Self::Sixteen
        }
    }

    /// The nearest colour that this depth has, or `None` if it has no colours.
    fn reduce(self, colour: Color) -> Option<Color> {
        let exact: anstyle::Color = match (self, colour) {
            (Self::None, _) => return None,
            (Self::Indexed | Self::Sixteen, Color::Rgb(red, green, blue)) => RgbColor(red, green, blue).into(),
            (Self::Sixteen, Color::Indexed(index)) => Ansi256Color(index).into(),
            _ => return Some(colour),
        };

        let nearest = if self == Self::Indexed {
            anstyle_lossy::color_to_xterm(exact)
        } else {
            Ansi256Color::from_ansi(anstyle_lossy::color_to_ansi(exact, anstyle_lossy::palette::VGA))
        };
        Some(Color::Indexed(nearest.index()))
    }
}

/// A loaded theme. Indexing it with a [`Role`] gives that role's style.
#[derive(Clone, Debug, PartialEq)]
pub struct Theme {
    /// The name or path by which it was asked for.
    pub name: String,
    /// The files that it was read from.
    pub files: Vec<PathBuf>,
    styles: HashMap<Role, Style>,
    ascii: bool,
}

impl Theme {
    /// Loads a built-in theme by its name, or a theme file by its path, for the terminal in use.
    pub fn load(name: &str) -> Result<Self> {
        Self::load_for(name, ColourDepth::of_terminal())
    }

    /// Loads a theme and those that it inherits from, with colours reduced to `depth`.
    pub fn load_for(name: &str, depth: ColourDepth) -> Result<Self> {
        let Lineage { themes, files } = Lineage::read(name)?;

        // A theme's own settings win over those that it inherits.
        let has_colour = themes.iter().find_map(|theme| theme.colour).unwrap_or(true);
        let ascii = themes.iter().find_map(|theme| theme.ascii).unwrap_or(false);
        let depth = if has_colour { depth } else { ColourDepth::None };

        // The styles are inserted from the last ancestor on, so that a theme's own replace those that it inherits.
        let mut styles = HashMap::new();
        for theme in themes.into_iter().rev() {
            for (role, spec) in theme.styles {
                styles.insert(role, spec.style(depth));
            }
        }

        Ok(Self { name: name.into(), files, styles, ascii })
    }

    /// If the theme is ASCII only, replaces the symbols that the workbench draws with. Other non-ASCII text stays.
    pub fn apply_ascii_fallback(&self, screen: &mut Buffer) {
        if !self.ascii {
            return;
        }
        for cell in &mut screen.content {
            if let Some(plain) = ascii_replacement(cell.symbol()) {
                cell.set_char(plain);
            }
        }
    }
}

/// The ASCII character that stands for a symbol that the workbench draws with. Any other text has none.
fn ascii_replacement(symbol: &str) -> Option<char> {
    const SIGNS: [(&str, char); 15] = [
        ("─–", '-'),
        ("━", '='),
        ("│▌‖", '|'),
        ("╭╮╰╯├└┼┤┴⊕", '+'),
        ("●◆•", 'o'),
        ("▸›→↳↵≥", '>'),
        ("←", '<'),
        ("▾↓", 'v'),
        ("▲↑", '^'),
        ("·…▁▂", '.'),
        ("▃▄▅", ':'),
        ("▆▇█┃", '#'),
        ("×", 'x'),
        ("Δ", 'd'),
        ("↻◇Σ≡⋮³✗", '*'),
    ];
    if symbol.is_ascii() {
        return None;
    }

    for (signs, plain) in SIGNS {
        if signs.contains(symbol) {
            return Some(plain);
        }
    }
    let is_braille = symbol.starts_with(|letter| ('\u{2801}'..='\u{28ff}').contains(&letter));
    is_braille.then_some('*')
}

/// A theme and those that it inherits from.
#[derive(Default)]
struct Lineage {
    /// The theme that was asked for is first, and each one is followed by its parent.
    themes: Vec<ThemeFile>,
    /// The paths of those that are not built in.
    files: Vec<PathBuf>,
}

impl Lineage {
    fn read(name: &str) -> Result<Self> {
        let mut lineage = Self::default();
        let mut name = name.to_owned();
        loop {
            if lineage.themes.len() > MAX_INHERITANCE_DEPTH {
                bail!("themes inherit from each other in a circle, through {}", quote(&name));
            }
            let theme: ThemeFile = lineage.read_source(&name)?.parse()?;
            let parent = theme.inherits.clone();
            lineage.themes.push(theme);

            match parent {
                Some(parent) => name = parent,
                // A theme that names no parent inherits from `default`, which has none.
                None if name == "default" => return Ok(lineage),
                None => name = "default".into(),
            }
        }
    }

    /// The text of a built-in theme, or else of a file, whose path is relative to the file that was read last.
    fn read_source(&mut self, name: &str) -> Result<Source> {
        for (built_in, text) in BUILT_IN_THEMES {
            if built_in == name {
                return Ok(Source { path: name.into(), text: text.into() });
            }
        }

        let folder = self.files.last().and_then(|file| file.parent()).unwrap_or(Path::new("."));
        let path = resolve(folder, name);
        if !path.exists() {
            let built_in = list(BUILT_IN_THEMES.map(|(name, _)| name));
            return Err(input_error!("there is no theme file {}, and the built-in themes are {built_in}", quote(name)));
        }
        let source = Source::read(&path)?;
        self.files.push(path);
        Ok(source)
    }
}

impl Index<Role> for Theme {
    type Output = Style;

    fn index(&self, role: Role) -> &Style {
        const PLAIN: &Style = &Style::new();
        self.styles.get(&role).unwrap_or(PLAIN)
    }
}

impl StyleSpec {
    fn style(self, depth: ColourDepth) -> Style {
        let fg = self.fg.and_then(|ColourSpec(colour)| depth.reduce(colour));
        let bg = self.bg.and_then(|ColourSpec(colour)| depth.reduce(colour));

        let mut add_modifier = Modifier::empty();
        add_modifier.set(Modifier::BOLD, self.bold);
        add_modifier.set(Modifier::DIM, self.dim);
        add_modifier.set(Modifier::ITALIC, self.italic);
        add_modifier.set(Modifier::UNDERLINED, self.underline);
        add_modifier.set(Modifier::REVERSED, self.reverse);

        Style { fg, bg, add_modifier, ..Style::new() }
    }
}
