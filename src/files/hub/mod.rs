//! Downloads from the Hugging Face hub into its standard cache, which Python's huggingface_hub shares.
//!
//! What is cached is used without asking the hub, so a run starts at once and with no network.
//!
//! The `hf-hub` crate is not used, because of how version 1.0 downloads into the cache. It starts a broken download
//! again from the first byte, and by default has no timeout for one that stalls. It checks neither the status of the
//! answer that carries a file nor the file's SHA-256, so it can cache an error page as the file. It also loses the commit
//! and the ETag if only a relative redirect names them.

mod download;
mod http;
mod listing;
mod repo;
mod settings;

pub use listing::Listing;
pub use repo::HubRepo;
