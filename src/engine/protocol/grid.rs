//! The Mixer's grid, which has the replies to a few prompts side by side: what a viewer asks for, and what it is sent.

use serde::{Deserialize, Serialize};

use super::preview::Reply;
use crate::{config::SliderSentences, random::Key};

/// What the grid shows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GridRequest {
    /// Which few of the prompts it has. This wraps around, in both directions.
    pub page: isize,
    /// The sentences of a slider that has not been trained yet. If there are any, the columns are the base model with
    /// each and with none. Otherwise they are five scales of the selected slider.
    pub sentences: Option<SliderSentences>,
}

/// The grid, which is sent repeatedly as its replies grow.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// The `MixerState::grid_hash` of the state for which this was computed.
    pub state_hash: Key,
    /// Which of the `pages` this is, counting from 0.
    pub page: usize,
    pub pages: usize,
    /// Each column's scale. For a sentence, it is the scale at which the slider will act like that sentence.
    pub scales: Vec<f64>,
    pub rows: Vec<GridRow>,
    /// Why it could not be computed.
    pub failure: Option<String>,
}

/// One prompt, with its reply in each column.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GridRow {
    pub prompt: String,
    pub cells: Vec<GridCell>,
}

/// One reply of the grid.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GridCell {
    pub reply: Reply,
    /// Its length so far, without the token that has ended it.
    pub tokens: usize,
}
