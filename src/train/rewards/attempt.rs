//! What a reward is computed from: a row of the data, and a reply that was sampled for it.

use crate::{
    data::{Dataset, Record},
    error::Result,
};

/// A row of the data.
pub struct Problem {
    /// The user's last message.
    pub input: String,
    /// The right answer, or nothing if the row has none.
    pub reference: String,
    /// The row as its file has it.
    pub columns: Record,
}

/// A reply to a problem.
pub struct Attempt<'a> {
    pub problem: &'a Problem,
    pub text: String,
    /// How many tokens it has, with the one that ended it.
    pub tokens: usize,
}

impl Problem {
    /// The problem of each of a dataset's rows.
    pub fn read_all(data: &Dataset) -> Result<Vec<Self>> {
        let mut problems = Vec::new();
        data.read_again(&mut |row| {
            problems.push(Self {
                input: row.content.input().into(),
                reference: row.content.reply().into(),
                columns: row.columns,
            })
        })?;
        Ok(problems)
    }
}
