//! An HTTP server that speaks OpenAI's API.
//!
//! Its own thread checks requests, makes their tokens and scales, and writes responses. The thread that owns the device
//! calls [`Server::step`], which runs all the requests as rows of one decoder.

mod api_error;
mod catalog;
mod connections;
mod endpoint;
mod guard;
mod intake;
mod listener;
mod parameters;
mod pending;
mod places;
mod request_log;
mod response;
mod routes;
mod server;

pub use catalog::{Catalog, PartEncoders, ServedMix};
pub use listener::{API_KEY_VARIABLE, DEFAULT_PORT, LOOPBACK, Options};
pub use server::Server;
