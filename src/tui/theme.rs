//! Themes, which give a style to each role that text can have.
//!
//! A theme is a YAML file that may inherit from another, and in the end from `default`. Its colours are reduced to
//! those that the terminal supports when it is loaded.

use std::{collections::HashMap, ops::Index, path::PathBuf};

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
        text.parse()
            .map(Self)
            .map_err(|_| format!("{} is not a colour's name, a number to 255, or \"#rrggbb\"", quote(&text)))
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
        let variable = |name| std::env::var(name).unwrap_or_default();
        match (variable("TERM"), variable("COLORTERM").as_str()) {
            (term, _) if !variable("NO_COLOR").is_empty() || term == "dumb" || term.starts_with("vt") => Self::None,
            (_, "truecolor" | "24bit") => Self::True,
            (term, _) if term.contains("256") || term.contains("kitty") || term.contains("direct") => Self::Indexed,
            _ => Self::Sixteen,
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
        let sixteen = || Ansi256Color::from_ansi(anstyle_lossy::color_to_ansi(exact, anstyle_lossy::palette::VGA));
        Some(Color::Indexed(if self == Self::Indexed { anstyle_lossy::color_to_xterm(exact) } else { sixteen() }.0))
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
        let mut chain = Vec::<ThemeFile>::new();
        let mut files = Vec::<PathBuf>::new();
        let mut next = Some(name.to_owned());
        while let Some(name) = next {
            let path = resolve(files.last().and_then(|file| file.parent()).unwrap_or(".".as_ref()), &name);
            let source = match BUILT_IN_THEMES.iter().find(|(shipped, _)| *shipped == name) {
                _ if chain.len() > MAX_INHERITANCE_DEPTH => {
                    bail!("themes inherit from each other in a circle, through {}", quote(&name))
                }
                Some((_, text)) => Source { path: name.clone().into(), text: text.to_string() },
                None if path.exists() => Source::read(files.push_mut(path))?,
                None => {
                    return Err(input_error!(
                        "there is no theme file {}, and the built-in themes are {}",
                        quote(&name),
                        list(BUILT_IN_THEMES.map(|(name, _)| name))
                    ));
                }
            };
            let file: ThemeFile = source.parse()?;
            next = file.inherits.clone().or((name != "default").then(|| "default".into()));
            chain.push(file);
        }
        let depth = if chain.iter().find_map(|file| file.colour) == Some(false) { ColourDepth::None } else { depth };
        let ascii = chain.iter().find_map(|file| file.ascii) == Some(true);
        let styles = chain
            .into_iter()
            .rev()
            .flat_map(|file| file.styles)
            .map(|(role, spec)| (role, spec.style(depth)))
            .collect();
        Ok(Self { name: name.into(), files, styles, ascii })
    }

    /// If the theme is ASCII only, replaces the symbols that the workbench draws with. Other non-ASCII text stays.
    pub fn apply_ascii_fallback(&self, screen: &mut Buffer) {
        const SIGNS: [(&str, char); 15] = [
            ("─–", '-'),
            ("━", '='),
            ("│▌‖", '|'),
            ("╭╮╰╯├└┼┤┴⊕", '+'),
            ("●◆•", 'o'),
            ("▸›→↳↵", '>'),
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
        for cell in screen.content.iter_mut().filter(|cell| self.ascii && !cell.symbol().is_ascii()) {
            let is_braille = cell.symbol().starts_with(|c| ('\u{2801}'..='\u{28ff}').contains(&c));
            let plain = SIGNS.iter().find(|(signs, _)| signs.contains(cell.symbol())).map(|(_, plain)| *plain);
            if let Some(plain) = plain.or(is_braille.then_some('*')) {
                cell.set_char(plain);
            }
        }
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
        let paint = |paint: Option<ColourSpec>| paint.and_then(|ColourSpec(colour)| depth.reduce(colour));
        let flags = [
            (self.bold, Modifier::BOLD),
            (self.dim, Modifier::DIM),
            (self.italic, Modifier::ITALIC),
            (self.underline, Modifier::UNDERLINED),
            (self.reverse, Modifier::REVERSED),
        ];
        let add_modifier = flags.into_iter().filter(|(on, _)| *on).map(|(_, flag)| flag).collect();
        Style { fg: paint(self.fg), bg: paint(self.bg), add_modifier, ..Style::new() }
    }
}
