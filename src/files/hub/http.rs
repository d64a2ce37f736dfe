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
/// The hub counts requests in windows of five minutes, so it has no reason to ask for more than this.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const MAX_REDIRECTS: usize = 8;
/// The statuses of a hub that may answer if it is asked again.
const BUSY_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];

/// What a request asks for.
#[derive(Clone, Copy)]
pub enum Method {
    Head,
    /// The bytes from this offset on.
    Get {
        from: u64,
    },
}

/// What to do when the hub takes a connection, and then does not answer.
#[derive(Clone, Copy, PartialEq)]
pub enum IfUnanswered {
    Retry,
    Fail,
}

/// The hub's answer, after any redirects.
pub struct Answer {
    /// Whichever response named them first, since that is the hub's own and the last may be from a file server.
    pub commit: Option<String>,
    pub etag: Option<String>,
    /// The size that the hub gives for a file to which it redirects.
    linked_size: Option<u64>,
    pub response: Response<Body>,
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

/// The entity tag in a header, without its quotes or the mark of a weak one.
fn entity_tag(response: &Response<Body>, name: &str) -> Option<String> {
    let tag = header(response, name)?;
    Some(tag.trim_start_matches("W/").trim_matches('"').to_owned())
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<String> {
        header(&self.response, name)
    }

    /// The size of the file that it is about, if it names one that is not 0.
    pub fn file_size(&self) -> Option<u64> {
        let size = match self.linked_size {
            Some(size) => size,
            None => self.header("content-length")?.parse().ok()?,
        };
        if size == 0 { None } else { Some(size) }
    }

    /// The address of the page that follows in a long list. `url` is that of this page.
    pub fn next_page(&self, url: &str) -> Option<String> {
        // The header reads as `<URL>; rel="prev", <URL>; rel="next"`.
        for link in self.header("link")?.split('<') {
            if let Some((target, parameters)) = link.split_once('>')
                && parameters.split([';', ',']).any(|part| part.trim().replace('"', "") == "rel=next")
            {
                return Some(redirect_target(url, target));
            }
        }
        None
    }

    /// How long a busy hub asks us to wait.
    fn asked_wait(&self) -> Option<Duration> {
        if self.status() == 429
            && let Some(wait) = self.header("ratelimit").and_then(|header| time_until_reset(&header))
        {
            return Some(wait);
        }
        let seconds = self.header("retry-after")?.trim().parse().ok()?;
        Some(Duration::from_secs(seconds))
    }
}

/// The wait that a `ratelimit` header asks for. It reads as `"api";r=0;t=55` if no request is left for 55 seconds.
fn time_until_reset(header: &str) -> Option<Duration> {
    let number_of = |name: &str| {
        let mut parameters = header.split([';', ',']).filter_map(|part| part.split_once('='));
        let (_, value) = parameters.find(|(key, _)| key.trim() == name)?;
        value.trim().parse::<u32>().ok()
    };
    let requests_left = number_of("r")?;
    if requests_left > 0 {
        return None;
    }
    // The seconds have been rounded down.
    Some(Duration::from_secs(u64::from(number_of("t")?) + 1))
}

pub fn network_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Network, format!("cannot download from the model hub: {cause}"))
}

/// Waits before the retry with this number, counting from 0, or as long as the hub has `asked`. The `reporter` can
/// cancel the wait.
pub fn wait_before_retry(retry: u32, asked: Option<Duration>, reporter: &dyn Reporter) -> Result<()> {
    const SLICE: Duration = Duration::from_millis(50);

    if let Some(asked) = asked {
        let seconds = asked.as_secs();
        if asked > LONGEST_WAIT {
            return Err(network_error(format_args!("it takes no more requests for {seconds} s")));
        }
        reporter.note(&format!("the model hub is busy, and asks for a wait of {seconds} s"));
    }

    let wait = asked.unwrap_or(FIRST_WAIT * 2u32.pow(retry));
    let slices = wait.div_duration_f64(SLICE).ceil() as u32;
    for slice in 0..slices {
        std::thread::sleep(SLICE);
        let share = f64::from(slice) / f64::from(slices);
        reporter.progress(ProgressReport::share("waiting to ask the model hub again".into(), share))?;
    }
    Ok(())
}

/// Sends a request, and sends it again while the hub is busy. Any other status is for the caller to judge.
pub fn request(url: &str, method: Method, if_unanswered: IfUnanswered, reporter: &dyn Reporter) -> Result<Answer> {
    let timeout = match method {
        Method::Head => settings::metadata_timeout(),
        Method::Get { .. } => settings::download_timeout(),
    };

    let mut retry = 0;
    loop {
        let mut asked_wait = None;
        let cause = match follow_redirects(url, method, timeout) {
            Ok(answer) if BUSY_STATUSES.contains(&answer.status()) => {
                asked_wait = answer.asked_wait();
                format!("it answered {}", answer.status())
            }
            Ok(answer) => return Ok(answer),
            Err(error) if if_unanswered == IfUnanswered::Retry && is_transient(&error) => error.to_string(),
            Err(error) => return Err(network_error(error)),
        };

        if retry == RETRIES {
            return Err(network_error(format_args!("{cause}, {} times", RETRIES + 1)));
        }
        wait_before_retry(retry, asked_wait, reporter)?;
        retry += 1;
    }
}

/// Sends a request that the cache can stand in for. A busy hub is asked once more, and only if that takes little time.
pub fn request_briefly(url: &str, method: Method) -> Result<Answer> {
    let timeout = settings::brief_timeout();
    let answer = follow_redirects(url, method, timeout).map_err(network_error)?;

    let wait = answer.asked_wait().unwrap_or(FIRST_WAIT);
    if !BUSY_STATUSES.contains(&answer.status()) || wait > timeout {
        return Ok(answer);
    }
    std::thread::sleep(wait);
    follow_redirects(url, method, timeout).map_err(network_error)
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
    let host_start = match url.find("://") {
        Some(scheme_end) => scheme_end + "://".len(),
        None => 0,
    };
    match url[host_start..].find(['/', '?']) {
        Some(host_length) => &url[..host_start + host_length],
        None => url,
    }
}

/// The URL that a `location` header means in the answer to `url`.
fn redirect_target(url: &str, location: &str) -> String {
    if location.starts_with("http://") || location.starts_with("https://") {
        return location.into();
    }
    if location.starts_with("//") {
        let scheme = url.split("//").next().unwrap_or_default();
        return format!("{scheme}{location}");
    }
    if location.starts_with('/') {
        return format!("{}{location}", origin(url));
    }

    let without_query = url.split('?').next().unwrap_or_default();
    let folder = without_query.rsplit_once('/').map_or(url, |(folder, _)| folder);
    format!("{folder}/{location}")
}

/// A client that follows no redirect, and takes no status for an error.
fn agent(timeout: Duration) -> Agent {
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("loradeck/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_recv_response(Some(timeout));
    config.build().into()
}

fn send(agent: &Agent, url: &str, method: Method, token: Option<&str>) -> Result<Response<Body>, ureq::Error> {
    let mut request = match method {
        Method::Head => agent.head(url),
        Method::Get { .. } => agent.get(url),
    };

    // Sizes and offsets must count the file's own bytes, so no compression is accepted.
    request = request.header("accept-encoding", "identity");
    if let Some(token) = token {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    if let Method::Get { from } = method
        && from > 0
    {
        request = request.header("range", format!("bytes={from}-"));
    }
    request.call()
}

/// Redirects are followed here, because only the first response names the commit, and because the token must not be sent
/// to other hosts.
fn follow_redirects(url: &str, method: Method, timeout: Duration) -> Result<Answer, ureq::Error> {
    let agent = agent(timeout);
    let endpoint = settings::endpoint();
    let token = settings::token();

    let mut url = url.to_owned();
    let mut commit = None;
    let mut etag = None;
    let mut linked_size = None;
    for _ in 0..MAX_REDIRECTS {
        let token_to_send = if origin(&url) == origin(&endpoint) { token.as_deref() } else { None };
        let response = send(&agent, &url, method, token_to_send)?;

        commit = commit.or(header(&response, "x-repo-commit"));
        etag = etag.or(entity_tag(&response, "x-linked-etag"));
        linked_size = linked_size.or(header(&response, "x-linked-size").and_then(|size| size.parse().ok()));

        if response.status().is_redirection()
            && let Some(location) = header(&response, "location")
        {
            url = redirect_target(&url, &location);
            continue;
        }
        let etag = etag.or(entity_tag(&response, "etag"));
        return Ok(Answer { commit, etag, linked_size, response });
    }
    Err(ureq::Error::TooManyRedirects)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_asks_for_a_wait_only_once_it_is_used_up() {
        assert_eq!(time_until_reset(r#""api";r=0;t=55"#), Some(Duration::from_secs(56)));
        assert_eq!(time_until_reset(r#""resolvers"; r = 0; t = 0"#), Some(Duration::from_secs(1)));
        assert_eq!(time_until_reset(r#""api";r=4;t=55"#), None);
    }
}
