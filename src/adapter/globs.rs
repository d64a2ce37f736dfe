//! Matches the globs that give some of an adapter's modules a further factor on their scale.

use glob::Pattern;
use indexmap::IndexMap;

use crate::{
    error::{Result, input_error},
    text::quote,
};

/// An adapter's globs over module paths, each with its factor. `*` also matches dots; `?` and `[0-3]` are as in a
/// shell.
pub struct Globs<'a>(Vec<(Glob<'a>, f64)>);

/// A compiled glob. The mixer has one for every layer, so its literal prefix and suffix are compared first, which is
/// much faster than the pattern.
struct Glob<'a> {
    pattern: Pattern,
    prefix: &'a str,
    suffix: &'a str,
    /// Whether there is only a `*` between the prefix and the suffix, so that the pattern is not needed.
    is_single_star: bool,
}

impl<'a> Globs<'a> {
    pub fn new(globs: &'a IndexMap<String, f64>) -> Result<Self> {
        let compile = |(glob, value): (&'a String, &f64)| {
            let pattern = Pattern::new(glob)
                .map_err(|error| input_error!("{} is not a valid glob: {}", quote(glob), error.msg))?;
            let prefix = glob.split(['*', '?', '[']).next().unwrap_or_default();
            let suffix = glob.rsplit(['*', '?', ']']).next().unwrap_or_default();
            let is_single_star = glob.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix)) == Some("*");
            Ok((Glob { pattern, prefix, suffix, is_single_star }, *value))
        };
        globs.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    /// The first glob that matches none of the `paths`.
    pub(super) fn first_unmatched<'p>(&self, paths: impl Iterator<Item = &'p str> + Clone) -> Option<&str> {
        let mut globs = self.0.iter().map(|(glob, _)| glob);
        globs.find(|glob| !paths.clone().any(|path| glob.matches(path))).map(|glob| glob.pattern.as_str())
    }

    /// The product of the factors of the globs that match `path`.
    pub fn factor(&self, path: &str) -> f64 {
        self.0.iter().filter(|(glob, _)| glob.matches(path)).map(|(_, value)| value).product()
    }
}

impl Glob<'_> {
    fn matches(&self, path: &str) -> bool {
        let fits = path.starts_with(self.prefix) && path.ends_with(self.suffix);
        fits && (self.is_single_star && path.len() >= self.prefix.len() + self.suffix.len()
            || self.pattern.matches(path))
    }
}
