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
    pub fn refuse_web_pages(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if headers.contains_key(ORIGIN) {
            return Err(forbidden("a request with an `Origin` header, as a web page sends, is refused"));
        }
        if self.is_loopback && !host_is_this_machine(headers) {
            return Err(forbidden("the `Host` header must be localhost or a loopback address"));
        }
        Ok(())
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if let Some(key) = &self.api_key
            && !has_key(headers, key)
        {
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong"));
        }
        Ok(())
    }
}

fn forbidden(message: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "forbidden", message)
}

/// Any port will do, since SSH may forward another one.
fn host_is_this_machine(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(HOST) else {
        return false;
    };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else {
        return false;
    };

    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    // Hashes are compared, so that the time taken does not reveal how much of the key is right.
    bearer_token(headers).is_some_and(|given| Sha256::digest(given) == Sha256::digest(key))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("bearer") {
        return None;
    }
    Some(token.trim())
}
