//! One request to the hub, with its redirects, and with further attempts if the hub is busy.

use std::time::Duration;

use ureq::{
    Agent, Body,
    http::Response,
    tls::{RootCerts, TlsConfig},
};

use super::settings;
use crate::{
    error::{Error, ErrorKind, Result},
    report::{ProgressReport, Reporter},
};

/// How often a request is repeated. The wait before that doubles from the first, unless the hub names its own.
pub const RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 8;

/// The hub's answer, after any redirects.
pub struct Answer {
    /// Whichever response named them first, since that is the hub's own and the last may be from a file server.
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub linked_size: Option<u64>,
    pub response: Response<Body>,
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<String> {
        header(&self.response, name)
    }
}

pub fn network_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Network, format!("cannot download from the model hub: {cause}"))
}

/// Waits before the retry with this number, counting from 0, or as long as the hub has `asked`. `progress` can cancel.
pub fn wait_before_retry(retry: u32, asked: Option<Duration>, reporter: &dyn Reporter) -> Result<()> {
    const SLICE: Duration = Duration::from_millis(50);
    let slices = asked.unwrap_or(FIRST_WAIT * 2u32.pow(retry)).min(LONGEST_WAIT).div_duration_f64(SLICE).ceil() as u32;
    (0..slices).try_for_each(|slice| {
        std::thread::sleep(SLICE);
        reporter.progress(ProgressReport::share(
            "waiting to ask the model hub again".into(),
            f64::from(slice) / f64::from(slices),
        ))
    })
}

/// Sends a HEAD request, or with `from` a GET request for the bytes from that offset on. A busy hub is asked again, and
/// with `retry_unanswered` so is one that does not answer. Any other status is for the caller to judge.
pub fn request(url: &str, from: Option<u64>, retry_unanswered: bool, reporter: &dyn Reporter) -> Result<Answer> {
    let mut retry = 0;
    loop {
        let (cause, asked) = match follow_redirects(url, from) {
            Ok(answer) if [408, 429, 500, 502, 503, 504].contains(&answer.status()) => {
                let asked = answer.header("retry-after").and_then(|seconds| seconds.trim().parse().ok());
                (format!("it answered {}", answer.status()), asked.map(Duration::from_secs))
            }
            Ok(answer) => return Ok(answer),
            Err(error) if !retry_unanswered || !is_transient(&error) => return Err(network_error(error)),
            Err(error) => (error.to_string(), None),
        };
        if retry == RETRIES {
            return Err(network_error(format_args!("{cause}, {} times", RETRIES + 1)));
        }
        wait_before_retry(retry, asked, reporter)?;
        retry += 1;
    }
}

/// Whether an established connection failed, which may not happen again. With no network at all, asking again
/// would only delay the error.
fn is_transient(error: &ureq::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::Timeout(phase) => !matches!(phase, ureq::Timeout::Connect | ureq::Timeout::Resolve),
        ureq::Error::Io(error) => {
            [BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof].contains(&error.kind())
        }
        _ => false,
    }
}

/// The scheme, host and port of a URL.
fn origin(url: &str) -> &str {
    let host = url.find("://").map_or(0, |scheme| scheme + 3);
    url[host..].find(['/', '?']).map_or(url, |end| &url[..host + end])
}

/// The URL that a `location` header means in the answer to `url`.
fn redirect_target(url: &str, location: &str) -> String {
    let scheme = url.split("//").next().unwrap_or_default();
    let folder = url.split('?').next().and_then(|path| path.rsplit_once('/')).map_or(url, |(folder, _)| folder);
    match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}{location}"),
        _ if location.starts_with('/') => format!("{}{location}", origin(url)),
        _ => format!("{folder}/{location}"),
    }
}

/// Redirects are followed here, because only the first response names the commit, and because the token must not be sent
/// to other hosts.
fn follow_redirects(url: &str, from: Option<u64>) -> Result<Answer, ureq::Error> {
    let timeout = Some(if from.is_some() { settings::download_timeout() } else { settings::metadata_timeout() });
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("loradeck/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_recv_response(timeout);
    let agent: Agent = config.build().into();
    let (endpoint, token, mut url) = (settings::endpoint(), settings::token(), url.to_owned());
    let (mut commit, mut etag, mut linked_size) = (None, None, None);
    for _ in 0..MAX_REDIRECTS {
        let mut request =
            if from.is_some() { agent.get(&url) } else { agent.head(&url) }.header("accept-encoding", "identity");
        if let Some(token) = token.as_ref().filter(|_| origin(&url) == origin(&endpoint)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(from @ 1..) = from {
            request = request.header("range", format!("bytes={from}-"));
        }
        let response = request.call()?;
        let tag = |name: &str| Some(header(&response, name)?.trim_start_matches("W/").trim_matches('"').to_owned());
        commit = commit.or(header(&response, "x-repo-commit"));
        etag = etag.or(tag("x-linked-etag"));
        linked_size = linked_size.or(header(&response, "x-linked-size").and_then(|size| size.parse().ok()));
        match header(&response, "location").filter(|_| response.status().is_redirection()) {
            Some(location) => url = redirect_target(&url, &location),
            None => return Ok(Answer { commit, etag: etag.or(tag("etag")), linked_size, response }),
        }
    }
    Err(ureq::Error::TooManyRedirects)
}
