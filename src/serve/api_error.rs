//! A refusal or a failure, in the shape of OpenAI's errors.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind};

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The request's field that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: Some(code) }
    }

    pub fn bad_request(code: &'static str, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// A bad value of the field `param`.
    pub fn invalid(param: &str, message: impl ToString) -> Self {
        Self::bad_request("invalid_value", message).about(param)
    }

    /// A field, or a value of it, that the server does not support.
    pub fn unsupported(param: &str, message: impl ToString) -> Self {
        Self::bad_request("unsupported_parameter", message).about(param)
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Input => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, message: error.to_string(), param: error.key().map(Into::into), code: None }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.body())).into_response()
    }
}
