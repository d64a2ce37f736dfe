//! Makes minijinja behave as Jinja does in Python, where chat templates rely on it: the tests of a value's type, `%`,
//! and the methods of strings, lists and dicts that minijinja's own compatibility layer lacks or has only in part.

use std::borrow::Cow;

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    formatting::{FormatStyle, format},
    value::{ValueKind, from_args},
};

use super::python_strings::string_method;

/// Adds all of it to an environment.
pub fn install(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    environment.set_unknown_method_callback(call_method);

    // `rewrite` turns the operator `%` into this filter.
    environment.add_filter("percent", percent);
    environment.add_filter("wordcount", count_words);

    // No value of a conversation is a function.
    environment.add_test("callable", |_: &Value| false);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
}

/// The error of an operation that a template may not do.
pub fn invalid(message: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

fn call_method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let result = match value.kind() {
        ValueKind::String => string_method(value.as_str().unwrap_or_default(), name, arguments)?,
        ValueKind::Seq | ValueKind::Map => collection_method(value, name, arguments)?,
        _ => None,
    };
    match result {
        Some(result) => Ok(result),
        None => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

/// Calls a method of a list or a dict that changes nothing, or returns `None` for one that is left to minijinja.
fn collection_method(value: &Value, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    match name {
        "copy" => Ok(Some(value.clone())),
        "index" if value.kind() == ValueKind::Seq => {
            let (item,): (&Value,) = from_args(arguments)?;
            match value.try_iter()?.position(|other| other == *item) {
                Some(index) => Ok(Some(index.into())),
                None => Err(invalid("the item is not in the list")),
            }
        }
        _ => Ok(None),
    }
}

fn count_words(text: &str) -> usize {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count()
}

fn is_iterable(value: &Value) -> bool {
    matches!(
        value.kind(),
        ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable
    )
}

/// Python's `left % right`, which formats a string and takes the remainder of a number.
fn percent(left: Value, right: Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let arguments = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right] };
        return format(FormatStyle::Printf, pattern, &arguments).map(Value::from);
    }

    if let Some(dividend) = as_integer(&left)
        && let Some(divisor) = as_integer(&right)
    {
        let mut remainder = dividend.checked_rem(divisor).ok_or_else(|| invalid("it divides by zero"))?;
        // In Python, the remainder has the sign of the divisor.
        if remainder != 0 && (remainder < 0) != (divisor < 0) {
            remainder += divisor;
        }
        return Ok(Value::from(remainder));
    }

    let dividend = f64::try_from(left)?;
    let divisor = f64::try_from(right)?;
    Ok(Value::from(dividend - divisor * (dividend / divisor).floor()))
}

fn as_integer(value: &Value) -> Option<i64> {
    if value.is_integer() { value.as_i64() } else { None }
}
