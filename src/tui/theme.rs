//! Themes: a style for each role, reduced to the colours that the terminal has.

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

pub const SHIPPED: [(&str, &str); 5] = [
    ("default", include_str!("../../themes/default.yaml")),
    ("dark", include_str!("../../themes/dark.yaml")),
    ("light", include_str!("../../themes/light.yaml")),
    ("contrast", include_str!("../../themes/contrast.yaml")),
    ("mono", include_str!("../../themes/mono.yaml")),
];
const DEEPEST_INHERITANCE: usize = 8;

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
    Different,
    Trained,
    Likely,
    Unsure,
    Unlikely,
    First,
    Second,
    Third,
    Fourth,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    inherits: Option<String>,
    ascii: Option<bool>,
    colour: Option<bool>,
    #[serde(default, deserialize_with = "crate::config::by_name")]
    styles: indexmap::IndexMap<Role, Look>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Look {
    fg: Option<Paint>,
    bg: Option<Paint>,
    bold: bool,
    dim: bool,
    italic: bool,
    underline: bool,
    reverse: bool,
}

#[derive(Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct Paint(Color);

impl TryFrom<serde_json::Value> for Paint {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let text = crate::config::show(&value);
        text.parse()
            .map(Self)
            .map_err(|_| format!("{} is not a colour's name, a number to 255, or \"#rrggbb\"", quote(&text)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    None,
    Sixteen,
    Indexed,
    True,
}

impl Depth {
    fn of_terminal() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        match (variable("TERM"), variable("COLORTERM").as_str()) {
            (term, _) if !variable("NO_COLOR").is_empty() || term == "dumb" || term.starts_with("vt") => Self::None,
            (_, "truecolor" | "24bit") => Self::True,
            (term, _) if term.contains("256") || term.contains("kitty") || term.contains("direct") => Self::Indexed,
            _ => Self::Sixteen,
        }
    }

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

#[derive(Clone, Debug, PartialEq)]
pub struct Theme {
    /// As it was asked for.
    pub name: String,
    /// The files that it was read from.
    pub files: Vec<PathBuf>,
    styles: HashMap<Role, Style>,
    ascii: bool,
}

impl Theme {
    /// A shipped theme by its name, or a file.
    pub fn load(name: &str) -> Result<Self> {
        Self::load_for(name, Depth::of_terminal())
    }

    pub fn load_for(name: &str, depth: Depth) -> Result<Self> {
        let mut chain = Vec::<File>::new();
        let mut files = Vec::<PathBuf>::new();
        let mut next = Some(name.to_owned());
        while let Some(name) = next {
            let path = resolve(files.last().and_then(|file| file.parent()).unwrap_or(".".as_ref()), &name);
            let source = match SHIPPED.iter().find(|(shipped, _)| *shipped == name) {
                _ if chain.len() > DEEPEST_INHERITANCE => {
                    bail!("themes inherit from each other in a circle, through {}", quote(&name))
                }
                Some((_, text)) => Source { path: name.clone().into(), text: text.to_string() },
                None if path.exists() => Source::read(files.push_mut(path))?,
                None => {
                    return Err(input_error!(
                        "{} is no file, and the themes are {}",
                        quote(&name),
                        list(SHIPPED.map(|(name, _)| name))
                    ));
                }
            };
            let file: File = source.parse()?;
            next = file.inherits.clone().or((name != "default").then(|| "default".into()));
            chain.push(file);
        }
        let depth = if chain.iter().find_map(|file| file.colour) == Some(false) { Depth::None } else { depth };
        let ascii = chain.iter().find_map(|file| file.ascii) == Some(true);
        let styles = chain
            .into_iter()
            .rev()
            .flat_map(|file| file.styles)
            .map(|(role, look)| (role, look.style(depth)))
            .collect();
        Ok(Self { name: name.into(), files, styles, ascii })
    }

    /// In an ASCII theme, replaces the signs that the workbench draws with. Users' own letters stay.
    pub fn finish(&self, screen: &mut Buffer) {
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

impl Look {
    fn style(self, depth: Depth) -> Style {
        let paint = |paint: Option<Paint>| paint.and_then(|Paint(colour)| depth.reduce(colour));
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
