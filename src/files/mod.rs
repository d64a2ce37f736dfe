//! File access that every layer shares: paths, reading, atomic writes, safetensors, and downloads from the model hub.

mod append;
mod atomic;
mod data_extensions;
pub mod disk;
mod held_folder;
mod hub;
mod paths;
mod read;
mod repo;
pub mod run_layout;
mod temporary;
mod tensor_writer;
mod tensors;

pub use append::{append_json_row, append_whole};
pub use atomic::{Staged, backup_path, copy, copy_open, is_taken, move_aside, write_atomic, write_json, write_new};
pub use data_extensions::{COMPRESSED_EXTENSIONS, DATA_EXTENSIONS};
pub use disk::Writer as DiskWriter;
pub use held_folder::{HeldFolder, is_same_file};
pub use hub::{BranchFinder, Commits, HubKind, HubName, HubRepo, Listing, short_commit};
pub use paths::{absolute, cache_home, file_name, relative, resolve, this_program};
pub use read::{digest, digest_weights, entries, hex, read_json, read_text, sha256};
pub use repo::{Repo, is_dataset_id};
pub use temporary::{TempFolder, is_temporary, remove_temporaries};
pub use tensor_writer::{TensorWriter, write_tensors};
pub use tensors::{Entry, TensorFile};
