//! A value for each of the two models that are compared.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// One of the two models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Judged,
    /// The one that the other is compared with.
    Baseline,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Judged, Self::Baseline];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Compared<T> {
    pub judged: T,
    pub baseline: T,
}

impl<T> Compared<T> {
    pub fn from_fn(mut value_of: impl FnMut(Side) -> T) -> Self {
        Self { judged: value_of(Side::Judged), baseline: value_of(Side::Baseline) }
    }

    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Compared<U> {
        Compared::from_fn(|side| convert(&self[side]))
    }
}

impl<T> Index<Side> for Compared<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Judged => &self.judged,
            Side::Baseline => &self.baseline,
        }
    }
}

impl<T> IndexMut<Side> for Compared<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Judged => &mut self.judged,
            Side::Baseline => &mut self.baseline,
        }
    }
}
