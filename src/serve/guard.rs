//! Decides who may call the server.
//!
//! A web page can make its reader's browser call any address, loopback too. The browser then sends an `Origin`, or
//! after DNS rebinding a `Host` with the page's own name, so both are refused. On another address, the key keeps pages
//! out.

use std::net::IpAddr;

use axum::http::{
    HeaderMap, StatusCode,
    header::{AUTHORIZATION, HOST, ORIGIN},
    uri::Authority,
};
use sha2::{Digest, Sha256};

use super::api_error::ApiError;

pub struct Guard {
    pub is_loopback: bool,
    pub api_key: Option<String>,
}

impl Guard {
    pub fn admit(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let forbidden = |message| Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden", message));
        if headers.contains_key(ORIGIN) {
            return forbidden("a request with an `Origin` header, as a web page sends, is refused");
        }
        if self.is_loopback && !headers.get(HOST).is_some_and(|host| names_this_machine(host.as_bytes())) {
            return forbidden("the `Host` header must be localhost or a loopback address");
        }
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        // Hashes are compared, so that the time taken does not reveal how much of the key is right.
        match &self.api_key {
            Some(key) if given.map(Sha256::digest) != Some(Sha256::digest(key)) => {
                Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong"))
            }
            _ => Ok(()),
        }
    }
}

/// Any port will do, since SSH may forward another one.
fn names_this_machine(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}
