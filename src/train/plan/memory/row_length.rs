//! Lowers the limit on a training row's length until a run fits in memory, if its config sets no limit.

use std::sync::Arc;

use super::estimate::{Estimate, estimate};
use crate::{
    data::{Corpus, Splits},
    error::{ErrorKind, Result},
    report::Reporter,
    train::plan::{RunPlan, refusals::tolerated_lost_replies},
};

/// A run that does not fit with rows of this length needs other settings, and not shorter rows.
const LOWEST_LIMIT: usize = 1024;

/// The plan with training rows that are short enough for `free` bytes. If no limit would do, or if more than a few rows
/// would lose their replies, it is the plan as it was.
pub fn fit_row_length(plan: RunPlan, free: u64, reporter: &dyn Reporter) -> Result<RunPlan> {
    if plan.experiment.train.max_seq_length.is_some() {
        return Ok(plan);
    }
    let Estimate { peak, activations, .. } = estimate(&plan);
    // Shorter rows save only activations.
    let is_too_large_without_rows = peak.saturating_sub(activations) > free;
    if peak <= free || is_too_large_without_rows {
        return Ok(plan);
    }

    // Each try reads the rows again, so the limit is halved and not searched for exactly.
    let lowest = lowest_limit(&plan);
    let mut limit = plan.corpus.train.stats.longest;
    while limit > lowest {
        limit = (limit / 2).max(lowest);
        let splits = Splits::find(&plan.experiment, reporter)?;
        let corpus = match Corpus::from_splits(splits, plan.corpus.encoder.clone(), Some(limit), reporter) {
            Ok(corpus) => Arc::new(corpus),
            // The files have been read once, so it is this limit that leaves nothing to train.
            Err(error) if error.kind() == ErrorKind::Input => break,
            Err(error) => return Err(error),
        };

        let shorter = RunPlan { corpus, ..plan.clone() };
        if estimate(&shorter).peak <= free {
            return Ok(shorter);
        }
    }
    Ok(plan)
}

/// The lowest limit under which no more rows lose their replies than the config allows.
fn lowest_limit(plan: &RunPlan) -> usize {
    // The user has said what becomes of long rows, so any number of them may lose their replies.
    if plan.experiment.train.long_rows.is_some() {
        return LOWEST_LIMIT;
    }

    let data = &plan.corpus.train;
    let mut lengths = Vec::new();
    for index in 0..data.len() {
        let sides = data.sides(index);
        // A plain text is split, and so loses nothing.
        if sides.chosen.has_prompt() {
            lengths.push(sides.chosen.len().max(sides.rejected.len()));
        }
    }
    lengths.sort_unstable();

    let may_be_cut = tolerated_lost_replies(data.stats.rows).saturating_sub(data.stats.lost_replies);
    // The `may_be_cut` longest rows may be over the limit, and the next one must fit.
    let longest_kept = lengths.iter().rev().nth(may_be_cut).copied().unwrap_or(0);
    longest_kept.max(LOWEST_LIMIT)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        report::Silent,
        testing::{case, experiment, plan},
    };

    /// The plan for these rows, fitted to a little less memory than it needs. The model has a context of 8,192 tokens.
    fn fitted(rows: impl Iterator<Item = Value>) -> RunPlan {
        let folder = tempfile::tempdir().unwrap();
        for file in crate::files::entries(case("models/llama").as_ref()).unwrap() {
            let text = std::fs::read(&file).unwrap();
            std::fs::write(folder.path().join(file.file_name().unwrap()), text).unwrap();
        }
        let config_file = folder.path().join("config.json");
        let mut config: Value = crate::files::read_json(&config_file).unwrap();
        config["max_position_embeddings"] = 8192.into();
        crate::files::write_json(&config_file, &config).unwrap();

        let data = folder.path().join("rows.jsonl");
        std::fs::write(&data, rows.map(|row| format!("{row}\n")).collect::<String>()).unwrap();
        let model = format!("base_model={}", folder.path().display());
        let data_dir = format!("data_dir={}", data.display());
        let whole = plan(&experiment("llama", &[&model, &data_dir, "val_rows=0", "train_batch_size=1"]));

        let free = estimate(&whole).peak - 1;
        fit_row_length(whole, free, &Silent).unwrap()
    }

    #[test]
    fn memory_lowers_the_limit_only_while_few_rows_lose_their_replies() {
        let with_long_rows = |count| {
            let row = |index| json!({"prompt": "1;".repeat(if index < count { 1500 } else { 1 }), "completion": index});
            fitted((0..40).map(row))
        };

        let few = with_long_rows(2);
        assert!(few.corpus.origin.fitted_length < Some(3000));
        assert_eq!(few.corpus.train.len(), 38);
        assert_eq!(few.corpus.encoder.max_seq_length, 8192);

        let many = with_long_rows(3);
        assert_eq!(many.corpus.origin.fitted_length, Some(8192));
        assert_eq!(many.corpus.train.len(), 40);

        let text = fitted(std::iter::once(json!({"text": "1;".repeat(1500)})));
        assert_eq!(text.corpus.train.len(), 2);
        assert_eq!(text.corpus.train.stats.tokens, 3002);
    }
}
