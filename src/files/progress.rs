//! Progress reports from downloads and other long reads. The callback that receives them can also cancel the work.

use serde::{Deserialize, Serialize};

use crate::error::Result;

/// How far a download, or any other long read, has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgressReport {
    /// What is being done, such as `downloading config.json`.
    pub what: String,
    pub done: u64,
    /// 0 when it is not known.
    pub total: u64,
    /// Whether `done` and `total` count bytes. If not, only their ratio means anything.
    pub in_bytes: bool,
}

impl ProgressReport {
    /// A report for work of which only the finished fraction, from 0 to 1, is known.
    pub fn share(what: String, share: f64) -> Self {
        Self { what, done: (share * 1000.0) as u64, total: 1000, in_bytes: false }
    }
}

/// A callback that receives progress reports. If it returns an error, the work stops with that error.
pub type Progress<'a> = &'a mut dyn FnMut(ProgressReport) -> Result<()>;
