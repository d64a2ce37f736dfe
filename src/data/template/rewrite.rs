//! Rewrites a chat template's source where minijinja lacks a piece of Jinja's syntax or reads it otherwise, and refuses
//! one that is too deeply nested to compile. Line numbers stay as they are.

use std::ops::Range;

use minijinja::{
    machinery::{Span, Token, tokenize},
    syntax::SyntaxConfig,
};

use crate::error::{Result, bail};

/// The most tokens in one tag. minijinja compiles an expression by recursion, so a long one would overflow the stack.
const MAX_TAG_TOKENS: usize = 1000;
/// The most `elif` tags in a template, each of which is compiled inside the one before it.
const MAX_BRANCHES: usize = 1000;

/// A text to put in place of some bytes of the source.
struct Edit {
    bytes: Range<usize>,
    text: String,
}

impl Edit {
    fn replace(span: &Span, text: &str) -> Self {
        Self { bytes: span.start_offset as usize..span.end_offset as usize, text: text.into() }
    }

    fn insert_after(span: &Span, text: &str) -> Self {
        Self::insert_at(span.end_offset as usize, text)
    }

    fn insert_at(offset: usize, text: &str) -> Self {
        Self { bytes: offset..offset, text: text.into() }
    }
}

/// The source to compile in place of `source`.
pub fn rewrite(source: &str) -> Result<String> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let starts_in_expression = false;
    // A source that cannot be split into tokens is reported when it is compiled.
    let tokens: Vec<_> =
        tokenize(&source, starts_in_expression, SyntaxConfig::default()).map_while(Result::ok).collect();
    ensure_shallow(&tokens)?;

    // The sort below keeps this order for edits at the same place. So in `{% set ns.a = b % c %}`, the `)` of
    // `|percent(` comes before the text that is added to the end of the `set`.
    let mut edits = Vec::new();
    for at in 0..tokens.len() {
        if let Some(percent_edits) = percent_as_filter(&tokens, at) {
            edits.extend(percent_edits);
        }
    }
    for at in 0..tokens.len() {
        if let Some(edit) = edit_of_tag(&tokens[at..]) {
            edits.push(edit);
        }
    }
    for (token, span) in &tokens {
        if matches!(token, Token::TemplateData(_)) {
            edits.extend(keep_raw_white_space(&source, span));
        }
    }
    edits.sort_by_key(|edit| (edit.bytes.start, edit.bytes.end));

    let mut rewritten = String::new();
    let mut copied = 0;
    for edit in edits {
        rewritten.push_str(&source[copied..edit.bytes.start]);
        rewritten.push_str(&edit.text);
        copied = edit.bytes.end;
    }
    rewritten.push_str(&source[copied..]);
    Ok(rewritten)
}

/// Refuses a template whose compilation would recurse too deeply.
fn ensure_shallow(tokens: &[(Token, Span)]) -> Result<()> {
    for tag in tokens.split(|(token, _)| matches!(token, Token::VariableEnd | Token::BlockEnd)) {
        // A tag has a token at this index only if it is over the limit.
        if let Some((_, span)) = tag.get(MAX_TAG_TOKENS) {
            let line = span.start_line;
            bail!("the chat template has an expression of more than {MAX_TAG_TOKENS} parts, at its line {line}");
        }
    }

    let branches = tokens.iter().filter(|(token, _)| matches!(token, Token::Ident("elif"))).count();
    if branches > MAX_BRANCHES {
        bail!("the chat template has more than {MAX_BRANCHES} `elif` tags");
    }
    Ok(())
}

/// The edit of the tag with which `tokens` begin, if it needs one.
fn edit_of_tag(tokens: &[(Token, Span)]) -> Option<Edit> {
    let [(Token::BlockStart, _), (Token::Ident(keyword), span), rest @ ..] = tokens else { return None };
    match *keyword {
        // `{% generation %}` only marks what to train, which is found here without it.
        "generation" => Some(Edit::replace(span, "if true")),
        "endgeneration" => Some(Edit::replace(span, "endif")),
        "set" => measure_assignment(rest),
        _ => None,
    }
}

/// If the text at `span` is that of a `{% raw %}` block, the edits that keep minijinja from trimming what Jinja keeps:
/// a line break after the opening tag, and spaces that stand between the two tags on one line.
fn keep_raw_white_space(source: &str, span: &Span) -> Vec<Edit> {
    let start = span.start_offset as usize;
    let end = span.end_offset as usize;
    if !ends_with_raw_tag(&source[..start]) {
        return Vec::new();
    }

    // `{% raw %}` becomes `{% raw +%}`, and `{% endraw %}` becomes `{%+ endraw %}`.
    let mut edits = vec![Edit::insert_at(start - "%}".len(), "+")];
    if !source[start..end].contains('\n')
        && let Some(end_tag) = source[end..].strip_prefix("{%")
        && !end_tag.starts_with(['-', '+'])
    {
        edits.push(Edit::insert_at(end + "{%".len(), "+"));
    }
    edits
}

fn ends_with_raw_tag(source: &str) -> bool {
    let Some(inside) = source.strip_suffix("%}") else { return false };
    let Some(opening) = inside.trim_end().strip_suffix("raw") else { return false };
    opening.trim_end().trim_end_matches(['-', '+']).ends_with("{%")
}

/// If the tokens after a `set` assign to a namespace, the edit that measures the new value. Only a namespace carries a
/// value from one pass of a loop to the next.
fn measure_assignment(tokens: &[(Token, Span)]) -> Option<Edit> {
    let [(Token::Ident(namespace), _), (Token::Dot, _), (Token::Ident(name), _), (Token::Assign, _), ..] = tokens
    else {
        return None;
    };
    let (_, last) = tokens.iter().take_while(|(token, _)| !matches!(token, Token::BlockEnd)).last()?;
    // `affordable` is our own Jinja test. It fails on a value that is too large, which stops a loop that grows one.
    // `{% set ns.a = 1 %}` becomes `{% set ns.a = 1 %}{% if ns.a is affordable %}{% endif %}`.
    Some(Edit::insert_after(last, &format!(" %}}{{% if {namespace}.{name} is affordable %}}{{% endif")))
}

/// If the token at `at` is a `%` that may format a string, the edits that turn `a % b` into `a |percent( b)`.
/// `percent` is our own filter for Python's `%`, which formats a string and takes the remainder of a number.
fn percent_as_filter(tokens: &[(Token, Span)], at: usize) -> Option<[Edit; 2]> {
    let [.., (before_left, _), (left, _), (Token::Mod, operator)] = &tokens[..=at] else { return None };

    // A filter binds more tightly than `%`, and would take only the `x` of `2 * x % 4`. So the left side must be a
    // single token, which no operator before it has a claim on.
    let is_single = matches!(left, Token::Str(_) | Token::String(_) | Token::Ident(_));
    let is_claimed = matches!(
        before_left,
        Token::Mul | Token::Div | Token::FloorDiv | Token::Mod | Token::Pow | Token::Dot | Token::Pipe | Token::Minus
    );
    if !is_single || is_claimed {
        return None;
    }

    let last = end_of_operand(&tokens[at + 1..])?;
    Some([Edit::replace(operator, "|percent("), Edit::insert_after(last, ")")])
}

/// The place of the last token of the operand with which `tokens` begin. That is one value with any attributes,
/// subscripts, calls and filters.
fn end_of_operand<'a>(tokens: &'a [(Token, Span)]) -> Option<&'a Span> {
    let mut depth = 0;
    for (index, (token, span)) in tokens.iter().enumerate() {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            Token::VariableEnd | Token::BlockEnd => return None,
            // An operand cannot end with one of these.
            Token::Dot | Token::Pipe | Token::Minus | Token::Pow => continue,
            _ => {}
        }

        let (next, _) = tokens.get(index + 1)?;
        let continues = matches!(next, Token::Dot | Token::Pipe | Token::ParenOpen | Token::BracketOpen | Token::Pow);
        if depth <= 0 && !continues {
            return Some(span);
        }
    }
    None
}
