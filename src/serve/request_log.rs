//! Writes a line for each request once it has ended. The line has none of the request's text, and not its key.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use axum::http::StatusCode;

use crate::text::{clip, one_line};

/// The length of the longest of HTTP's usual methods.
const MAX_METHOD_CHARS: usize = 7;

/// Where the lines go.
pub type LogSink = Arc<dyn Fn(&str) + Send + Sync>;

/// One request's line, which is written when the last clone of this is dropped. So a stream's is written at its end.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    sink: LogSink,
    start: Instant,
    method_and_route: String,
    /// `None` if the client has left before the response began.
    status: Option<StatusCode>,
    summary: Option<String>,
}

impl RequestLog {
    pub fn begin(sink: LogSink, method: &str, route: &'static str) -> Self {
        let method_and_route = format!("{} {route}", clip(method, MAX_METHOD_CHARS));
        let line = Line { sink, start: Instant::now(), method_and_route, status: None, summary: None };
        Self(Arc::new(Mutex::new(line)))
    }

    pub fn set_status(&self, status: StatusCode) {
        self.line().status = Some(status);
    }

    /// Adds what has been generated for the request.
    pub fn set_summary(&self, summary: String) {
        self.line().summary = Some(summary);
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let status = self.status.as_ref().map_or("abandoned", StatusCode::as_str);
        let mut text = format!("{} {status} {:.2}s", self.method_and_route, self.start.elapsed().as_secs_f64());
        if let Some(summary) = &self.summary {
            text += &format!(" {summary}");
        }
        (self.sink)(&one_line(&text));
    }
}
