//! Rewrites a chat template's source where minijinja lacks a piece of Jinja's syntax, and refuses one that is too deeply
//! nested to compile. Line numbers stay as they are.

use minijinja::{
    machinery::{Span, Token, tokenize},
    syntax::SyntaxConfig,
};

use crate::error::{Result, bail};

/// The most tokens in one tag. minijinja compiles an expression by recursion, so a long one would overflow the stack.
const MAX_TAG_TOKENS: usize = 1000;
/// The most `elif` tags in a template, each of which is compiled inside the one before it.
const MAX_BRANCHES: usize = 1000;

/// The source to compile in place of `source`.
pub fn rewrite(source: &str) -> Result<String> {
    let source = source.replace("\r\n", "\n");
    // A source that cannot be split into tokens is reported when it is compiled.
    let tokens: Vec<_> = tokenize(&source, false, SyntaxConfig::default()).map_while(Result::ok).collect();
    let tags = tokens.split(|(token, _)| matches!(token, Token::VariableEnd | Token::BlockEnd));
    if let Some((_, span)) = tags.filter_map(|tag| tag.get(MAX_TAG_TOKENS)).next() {
        bail!(
            "the chat template has an expression of more than {MAX_TAG_TOKENS} parts, at its line {}",
            span.start_line
        );
    }
    if tokens.iter().filter(|(token, _)| matches!(token, Token::Ident("elif"))).count() > MAX_BRANCHES {
        bail!("the chat template has more than {MAX_BRANCHES} `elif` tags");
    }
    let percents = (0..tokens.len()).filter_map(|at| percent_as_filter(&tokens, at)).flatten();
    let tags = (0..tokens.len()).filter_map(|at| edit_of_tag(&tokens[at..]));
    let mut edits: Vec<_> = percents.map(|(range, text)| (range, text.to_owned())).chain(tags).collect();
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (range, text) in edits {
        rewritten.extend([&source[copied..range.start], &text]);
        copied = range.end;
    }
    Ok(rewritten + &source[copied..])
}

/// The edit of the tag with which `tokens` begin, if it needs one.
fn edit_of_tag(tokens: &[(Token, Span)]) -> Option<(std::ops::Range<usize>, String)> {
    let range = |span: &Span| span.start_offset as usize..span.end_offset as usize;
    let [(Token::BlockStart, _), (Token::Ident(keyword), span), rest @ ..] = tokens else { return None };
    match (*keyword, rest) {
        // `{% generation %}` only marks what to train, which is found here without it.
        ("generation", _) => Some((range(span), "if true".into())),
        ("endgeneration", _) => Some((range(span), "endif".into())),
        // Only a namespace carries a value from one pass of a loop to the next, so that is where it is measured.
        ("set", [(Token::Ident(namespace), _), (Token::Dot, _), (Token::Ident(name), _), (Token::Assign, _), ..]) => {
            let last = rest.iter().take_while(|(token, _)| !matches!(token, Token::BlockEnd)).last()?;
            let end = range(&last.1).end;
            Some((end..end, format!(" %}}{{% if {namespace}.{name} is affordable %}}{{% endif")))
        }
        _ => None,
    }
}

/// If the token at `at` is a `%` that may format a string, the edits that turn `a % b` into `a |percent( b)`.
fn percent_as_filter(tokens: &[(Token, Span)], at: usize) -> Option<[(std::ops::Range<usize>, &'static str); 2]> {
    let token = |index: usize| tokens.get(index).map(|(token, _)| token);
    // A filter binds more tightly than `%`, so the left side must be a single token that no product takes first.
    let is_single = matches!(token(at.checked_sub(1)?)?, Token::Str(_) | Token::String(_) | Token::Ident(_));
    let is_taken = matches!(
        token(at.checked_sub(2)?)?,
        Token::Mul | Token::Div | Token::FloorDiv | Token::Mod | Token::Pow | Token::Dot | Token::Pipe | Token::Minus
    );
    if !matches!(token(at)?, Token::Mod) || !is_single || is_taken {
        return None;
    }
    // The right side is one value with any attributes, subscripts, calls and filters.
    let (mut end, mut depth) = (at + 1, 0);
    loop {
        match token(end)? {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            Token::VariableEnd | Token::BlockEnd => return None,
            _ => {}
        }
        let continues = matches!(token(end)?, Token::Dot | Token::Pipe | Token::Minus | Token::Pow)
            || matches!(token(end + 1)?, Token::Dot | Token::Pipe | Token::ParenOpen | Token::BracketOpen | Token::Pow);
        if depth <= 0 && !continues {
            break;
        }
        end += 1;
    }
    let (operator, close) = (&tokens[at].1, tokens[end].1.end_offset as usize);
    Some([(operator.start_offset as usize..operator.end_offset as usize, "|percent("), (close..close, ")")])
}
