//! Says whether the usual mistakes in a user's data are mended as it is read.

/// A careful reading trains the labels beside texts, writes BOS and a stop token once although a row has them too, and
/// does not score a held-out row that is also trained on. A literal one takes the rows as they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    Careful,
    Literal,
}
