//! Matches the globs that give some of an adapter's modules a further factor on their scale.

use glob::Pattern;
use indexmap::IndexMap;

use crate::{
    error::{Result, input_error},
    text::quote,
};

/// An adapter's globs over module paths, each with its factor. `*` also matches dots; `?` and `[0-3]` are as in a
/// shell.
pub struct Globs<'a> {
    globs: Vec<Glob<'a>>,
}

/// A compiled glob. The mixer has one for every layer, so its literal prefix and suffix are compared first, which is
/// much faster than the pattern.
struct Glob<'a> {
    pattern: Pattern,
    prefix: &'a str,
    suffix: &'a str,
    /// Whether there is only a `*` between the prefix and the suffix, so that the pattern is not needed.
    is_single_star: bool,
    factor: f64,
}

impl<'a> Globs<'a> {
    pub fn new(factors: &'a IndexMap<String, f64>) -> Result<Self> {
        let mut globs = Vec::with_capacity(factors.len());
        for (text, &factor) in factors {
            globs.push(Glob::compile(text, factor)?);
        }
        Ok(Self { globs })
    }

    /// The first glob that matches none of the `paths`.
    pub(super) fn first_unmatched<'p>(&self, paths: impl Iterator<Item = &'p str> + Clone) -> Option<&str> {
        for glob in &self.globs {
            if !paths.clone().any(|path| glob.matches(path)) {
                return Some(glob.pattern.as_str());
            }
        }
        None
    }

    /// The product of the factors of the globs that match `path`.
    pub fn factor(&self, path: &str) -> f64 {
        self.globs.iter().filter(|glob| glob.matches(path)).map(|glob| glob.factor).product()
    }
}

impl<'a> Glob<'a> {
    fn compile(text: &'a str, factor: f64) -> Result<Self> {
        let pattern =
            Pattern::new(text).map_err(|error| input_error!("{} is not a valid glob: {}", quote(text), error.msg))?;

        let prefix = text.split(['*', '?', '[']).next().unwrap_or_default();
        let suffix = text.rsplit(['*', '?', ']']).next().unwrap_or_default();
        let middle = text.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
        Ok(Self { pattern, prefix, suffix, is_single_star: middle == Some("*"), factor })
    }

    fn matches(&self, path: &str) -> bool {
        if !path.starts_with(self.prefix) || !path.ends_with(self.suffix) {
            return false;
        }
        let ends_overlap = path.len() < self.prefix.len() + self.suffix.len();
        if self.is_single_star && !ends_overlap {
            return true;
        }
        self.pattern.matches(path)
    }
}
