//! Puts each row on the side that it had, by a run's list of the rows that it trained on.
//!
//! The list is in the order of the files. So if a row on it is not recognised, that row is among the few between its
//! neighbours on the list. All of those count as trained.

use std::{collections::HashSet, path::Path};

use super::former_rows::{SourceRows, find_rows};
use crate::{data::TrainingFiles, error::Result};

/// The id of each row that the run trained on, as eight bytes in little-endian order. The first release wrote none.
const TRAINED_ROWS: &str = "trained_rows.bin";

pub fn read_list(run: &Path) -> Option<Vec<u64>> {
    let bytes = std::fs::read(run.join(TRAINED_ROWS)).ok()?;
    let (ids, _) = bytes.as_chunks();
    Some(ids.iter().copied().map(u64::from_le_bytes).collect())
}

/// A run's list, with what is needed to tell why a row is not on it.
pub struct TrainedList<'a> {
    pub ids: &'a [u64],
    /// Whether the data is as it was. Otherwise rows may have been added or removed since.
    pub has_same_data: bool,
    /// Whether `train_rows` has ended the list before the files did.
    pub is_cut_short: bool,
}

/// The rows that a run has trained on.
#[derive(Default)]
pub struct TrainedRows {
    /// Their ids as they are read today.
    pub ids: Vec<u64>,
    /// How many of them may have been held out instead.
    pub in_doubt: usize,
}

impl TrainedList<'_> {
    /// Corrects which rows of the sources are set aside for validation, and returns those that count as trained.
    pub fn apply(&self, sources: Vec<TrainingFiles>) -> Result<TrainedRows> {
        let listed: HashSet<_> = self.ids.iter().copied().collect();
        let found = sources.iter().map(|source| find_rows(source, &listed)).collect::<Result<Vec<_>>>()?;
        let before_unrecognised = self.ids_before_unrecognised(&found);
        let mut listed_rows_left = found.iter().flat_map(|source| &source.rows).filter_map(|row| row.listed_id).count();

        let mut trained = TrainedRows::default();
        let mut last_listed = None;
        for (mut source, SourceRows { rows, .. }) in sources.into_iter().zip(found) {
            // A file with no row on the list may be one that the run never read.
            let read_files: HashSet<_> =
                rows.iter().filter(|row| row.listed_id.is_some()).map(|row| row.file).collect();

            for (index, row) in rows.iter().enumerate() {
                if row.listed_id.is_some() {
                    last_listed = row.listed_id;
                    listed_rows_left -= 1;
                }
                // A bad row has no id, and is on neither side.
                let Some(id) = row.id else { continue };

                // A row that is not recognised may be a listed one, if the list has an unrecognised id at this place.
                let is_in_doubt = row.listed_id.is_none() && before_unrecognised.contains(&last_listed);
                let is_trained = row.listed_id.is_some() || is_in_doubt;
                if is_trained {
                    trained.ids.push(id);
                }

                // Only a source that sets rows aside has sides to correct.
                let Some(is_validation) = source.is_validation.as_mut().and_then(|sides| sides.get_mut(index)) else {
                    continue;
                };
                trained.in_doubt += usize::from(is_in_doubt);

                // A row that the run came to and did not train on was held out. One that it never saw stays as drawn.
                let is_past_limit = self.is_cut_short && listed_rows_left == 0;
                let was_seen = self.has_same_data && read_files.contains(&row.file) && !is_past_limit;
                if is_trained || was_seen {
                    *is_validation = !is_trained;
                }
            }
        }
        Ok(trained)
    }

    /// For each listed row that has not been found, the last one before it that has, or `None` if there is no such.
    fn ids_before_unrecognised(&self, found: &[SourceRows]) -> HashSet<Option<u64>> {
        let mut before = HashSet::new();
        if !self.has_same_data {
            return before;
        }
        let present: HashSet<_> =
            found.iter().flat_map(|source| &source.rows).filter_map(|row| row.listed_id).collect();
        let gone: HashSet<_> = found.iter().flat_map(|source| &source.gone).filter_map(|row| row.listed_id).collect();

        let mut last_present = None;
        for id in self.ids {
            if present.contains(id) {
                last_present = Some(*id);
            } else if !gone.contains(id) {
                before.insert(last_present);
            }
        }
        before
    }
}
