//! Downloads from the Hugging Face hub into its standard cache, which Python's huggingface_hub shares.
//!
//! What is cached is used without asking the hub, so a run starts at once and with no network. The `hf-hub` crate is not
//! used because it has no offline mode that tells an absent file from an unknown one, and brings a second HTTP stack.

mod download;
mod http;
mod listing;
mod repo;
mod settings;

pub use listing::Listing;
pub use repo::HubRepo;
