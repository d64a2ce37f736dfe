//! The rows that tuning searches on, and the other rows on which it reports.

use crate::{
    data::{LoadedSet, Split},
    error::{ErrorKind, Result, bail},
    eval::{CheckedSet, Criterion, NamedSet, SetList, SetLoader, SetRole},
    report::{Reporter, Silent},
};

/// Without a test split, one row in this many is held out.
const HELD_OUT_EVERY: usize = 5;
/// With fewer rows than this to search on or to report on, a set's figures are mostly chance.
const MIN_ROWS: usize = 16;

/// Some of a set's sequences.
#[derive(Clone)]
pub struct SomeRows {
    pub set: LoadedSet,
    pub sequences: Vec<usize>,
    pub criterion: Criterion,
}

impl SomeRows {
    fn new(set: &LoadedSet, criterion: &Criterion, sequences: Vec<usize>) -> Self {
        Self { set: set.clone(), sequences, criterion: criterion.clone() }
    }
}

/// The rows of one task.
#[derive(Clone)]
pub struct TuningSet {
    pub name: String,
    pub whole: CheckedSet,
    /// Its test split, if that is what is reported on.
    test: Option<CheckedSet>,
    pub(super) searched: SomeRows,
    pub(super) held_out: SomeRows,
}

impl TuningSet {
    /// What the whole set is judged by.
    pub fn criterion(&self) -> &Criterion {
        &self.searched.criterion
    }

    /// The whole set, and its test split if that is used.
    pub fn checked_sets(&self) -> impl Iterator<Item = &CheckedSet> {
        std::iter::once(&self.whole).chain(&self.test)
    }

    /// Loads a set to search on, or gives `None` if it does not exist.
    pub fn load(
        set: &NamedSet,
        list: &SetList,
        loader: &mut SetLoader,
        reporter: &dyn Reporter,
    ) -> Result<Option<Self>> {
        let Some(whole) = loader.load_if_present(set, list, reporter)? else {
            return Ok(None);
        };
        let mut test = match list.test_split_of(set) {
            Some(test) => loader.load_if_present(&test, list, reporter)?,
            None => None,
        };
        // A set with no validation split is its test split already, which then cannot also be the held-out rows.
        if test.as_ref().is_some_and(|test| test.rows.data.path == whole.rows.data.path) {
            test = None;
        }

        let data = &whole.rows.data;
        let all: Vec<_> = (0..data.len()).collect();
        let criterion = list.objective_of(set, data, reporter).criterion;
        let searched;
        let held_out;
        if let Some(test) = &test {
            let test_criterion = list.objective_of(set, &test.rows.data, &Silent).criterion;
            let of_test: Vec<_> = (0..test.rows.data.len()).collect();
            searched = SomeRows::new(&whole.rows, &criterion, all);
            held_out = SomeRows::new(&test.rows, &test_criterion, of_test);
        } else {
            // The last row of each group is held out. A set that does not fill one group gives its second row.
            let rows: Vec<_> = data.rows_in_use().collect();
            let place_in_group = if rows.len() < HELD_OUT_EVERY { 1 } else { HELD_OUT_EVERY - 1 };
            let place_of = |sequence: usize| rows.partition_point(|&row| row < data.row_of(sequence));
            let is_held_out = |sequence: &usize| place_of(*sequence) % HELD_OUT_EVERY == place_in_group;
            let (held, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_held_out);
            searched = SomeRows::new(&whole.rows, &criterion, others);
            held_out = SomeRows::new(&whole.rows, &criterion, held);
        }

        let name = set.name.clone();
        if searched.sequences.is_empty() || held_out.sequences.is_empty() {
            bail!("tuning needs two rows or more of {name}: some to search on, and some to report on");
        }
        Ok(Some(Self { name, whole, test, searched, held_out }))
    }
}

/// Loads the sets on which a mix is tuned by default, of which there may be none. A set that the user has named must be
/// usable. One that an adapter or a source has brought is left out if it is not, with a warning.
pub fn load_tuning_sets(list: &SetList, loader: &mut SetLoader, reporter: &dyn Reporter) -> Result<Vec<TuningSet>> {
    let mut sets = Vec::new();
    for set in list.for_judging_mixes() {
        let is_required = matches!(set.role, SetRole::Named | SetRole::Split(Split::Val));
        match TuningSet::load(&set, list, loader, reporter) {
            Ok(Some(loaded)) => sets.push(loaded),
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            Err(error) if is_required && list.mix.weight(&set.name) > 0.0 => return Err(error),
            Err(error) => reporter.warn(&format!("{} is left out: {}", set.name, error.headline())),
        }
    }
    Ok(sets)
}

pub(super) fn warn_if_too_few_rows(set: &str, searched_rows: usize, held_out_rows: usize, reporter: &dyn Reporter) {
    if searched_rows.min(held_out_rows) < MIN_ROWS {
        reporter.warn(&format!(
            "{set} has too few rows to trust: {searched_rows} to search on and {held_out_rows} to report on, and each \
             should be {MIN_ROWS} or more"
        ));
    }
}
