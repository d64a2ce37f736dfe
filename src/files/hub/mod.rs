//! Downloads from the Hugging Face hub into its standard cache, which Python's huggingface_hub shares.
//!
//! A repository uses what is cached without asking the hub. Only `commits` asks whether a branch has moved.
//!
//! The `hf-hub` crate is not used, because of how version 1.0 downloads into the cache. It starts a broken download
//! again from the first byte, and by default has no timeout for one that stalls. It checks neither the status of the
//! answer that carries a file nor the file's SHA-256, so it can cache an error page as the file. It also loses the commit
//! and the ETag if only a relative redirect names them.

mod commits;
mod download;
mod http;
mod listing;
mod repo;
mod settings;

pub use commits::{BranchFinder, Commits, HubKind, HubName, short_commit};
pub use listing::Listing;
pub use repo::HubRepo;
