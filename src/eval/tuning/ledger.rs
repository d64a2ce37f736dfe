//! What has been measured of each mix, and how a search looks that up.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use crate::{
    config::Mix,
    error::Error,
    eval::{Observations, Quantity},
};

/// A sample has three parts to search on, and one to report on.
pub const PARTS: usize = 4;

/// How many rows each part of a sample has.
pub type PartSizes = [usize; PARTS];

/// Some of a sample's parts. Each of the first three includes the one before it.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    /// Enough to tell the promising mixes of a grid.
    Glance,
    /// Enough to rule a mix out.
    Screen,
    Searched,
    HeldOut,
}

impl Rows {
    fn parts(self) -> Range<usize> {
        match self {
            Self::Glance => 0..1,
            Self::Screen => 0..2,
            Self::Searched => 0..3,
            Self::HeldOut => 3..4,
        }
    }

    /// How many rows these are, in a sample of such sizes.
    pub fn count(self, sizes: PartSizes) -> usize {
        sizes[self.parts()].iter().sum()
    }
}

/// One quantity on one sample.
#[derive(Clone)]
pub struct Reading {
    /// The sample's index.
    pub sample: usize,
    pub quantity: Quantity,
    /// The names by which the user knows the set and the quantity.
    pub set: String,
    pub name: String,
    /// Whether the sample is of the built-in general prompts.
    pub is_general: bool,
    pub sizes: PartSizes,
    /// About how long a row takes, in *passes*: the time of a forward pass over one row.
    pub passes_per_row: usize,
}

impl Reading {
    pub fn passes(&self, rows: Rows) -> usize {
        self.passes_per_row * rows.count(self.sizes)
    }

    /// Its name for the user, such as `val accuracy`.
    pub fn label(&self) -> String {
        format!("{} {}", self.set, self.name)
    }
}

/// A mix that may be tried.
#[derive(Clone)]
pub struct Point {
    pub mix: Mix,
    /// Its settings, which tell it from other points.
    pub key: String,
}

impl Point {
    pub fn new(mix: Mix) -> Self {
        Self { key: mix.settings().join(" "), mix }
    }
}

/// One part of a sample, at one point.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Place {
    pub point: String,
    pub sample: usize,
    pub part: usize,
}

/// A value that is yet to be measured.
pub struct Need {
    pub mix: Mix,
    pub place: Place,
    pub quantity: Quantity,
}

/// Why a walk through the search has stopped before its end.
pub enum Stop {
    Needs(Vec<Need>),
    Failed(Error),
}

/// The measurements so far.
#[derive(Default)]
pub struct Ledger {
    entries: HashMap<Place, Vec<Entry>>,
}

struct Entry {
    quantity: Quantity,
    /// It is not a number if the mix has no finite value.
    value: f64,
    has_cut_replies: bool,
}

impl Ledger {
    /// Records what a measurement of the `wanted` quantities has given.
    pub fn record(&mut self, place: Place, wanted: &[Quantity], observations: &Observations) {
        let entries = self.entries.entry(place).or_default();
        for quantity in Quantity::ALL {
            if let Some(observed) = observations.get(quantity) {
                entries.push(Entry { quantity, value: observed.value, has_cut_replies: observed.cut_replies > 0 });
            } else if wanted.contains(&quantity) {
                entries.push(Entry { quantity, value: f64::NAN, has_cut_replies: false });
            }
        }
    }

    fn entry(&self, place: &Place, quantity: Quantity) -> Option<&Entry> {
        self.entries.get(place)?.iter().find(|entry| entry.quantity == quantity)
    }

    /// A reading on some rows, which is the mean of its parts', once all of those have been measured.
    pub fn value(&self, point: &Point, reading: &Reading, rows: Rows) -> Option<f64> {
        let mut sum = 0.0;
        for place in places(point, reading, rows) {
            sum += self.entry(&place, reading.quantity)?.value * reading.sizes[place.part] as f64;
        }
        Some(sum / rows.count(reading.sizes) as f64)
    }

    /// Whether a reading is a length that some replies' limit has kept down.
    pub fn has_cut_replies(&self, point: &Point, reading: &Reading, rows: Rows) -> bool {
        let is_cut = |place: &Place| self.entry(place, reading.quantity).is_some_and(|entry| entry.has_cut_replies);
        places(point, reading, rows).iter().any(is_cut)
    }

    /// What has yet to be measured for a reading on some rows.
    pub fn needs(&self, point: &Point, reading: &Reading, rows: Rows) -> Vec<Need> {
        let mut needs = Vec::new();
        for place in places(point, reading, rows) {
            if self.entry(&place, reading.quantity).is_none() {
                needs.push(Need { mix: point.mix.clone(), place, quantity: reading.quantity });
            }
        }
        needs
    }
}

fn places(point: &Point, reading: &Reading, rows: Rows) -> Vec<Place> {
    let with_rows = rows.parts().filter(|&part| reading.sizes[part] > 0);
    with_rows.map(|part| Place { point: point.key.clone(), sample: reading.sample, part }).collect()
}

/// One walk's view of the ledger. It counts the work for what that walk has looked up so far, so a walk that decides by
/// its cost decides the same each time that it is repeated.
pub struct Lookup<'a> {
    ledger: &'a Ledger,
    counted: HashSet<(Place, &'static str)>,
    points: HashSet<String>,
    pub passes: usize,
}

impl<'a> Lookup<'a> {
    pub fn new(ledger: &'a Ledger) -> Self {
        Self { ledger, counted: HashSet::new(), points: HashSet::new(), passes: 0 }
    }

    /// How many different mixes it has looked up.
    pub fn trials(&self) -> usize {
        self.points.len()
    }

    /// A reading on some rows. If that has not been measured, the walk stops.
    pub fn value(&mut self, point: &Point, reading: &Reading, rows: Rows) -> Result<f64, Stop> {
        let Some(value) = self.ledger.value(point, reading, rows) else {
            return Err(Stop::Needs(self.ledger.needs(point, reading, rows)));
        };

        self.points.insert(point.key.clone());
        for place in places(point, reading, rows) {
            let passes = reading.passes_per_row * reading.sizes[place.part];
            if self.counted.insert((place, reading.quantity.name())) {
                self.passes += passes;
            }
        }
        Ok(value)
    }
}
