//! Why a request failed, independent of any dialect. Each dialect turns a [`Failure`] into its own error body.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use tallow::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Invalid,
    PromptTooLong {
        tokens: usize,
        window: usize,
    },
    Unauthorized,
    /// The host or origin is foreign.
    Forbidden,
    NotFound,
    UnknownModel,
    WrongMethod,
    TooLarge,
    /// The server was not started with the flag that this needs.
    NotEnabled,
    /// The model is loading, or the queue or the memory for requests is full. The client should retry.
    Unavailable,
    /// The client stopped sending or reading.
    Stalled,
    /// The hub could not be reached, or sent the wrong bytes.
    Upstream,
    Internal,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: Kind, message: impl Into<String>) -> Failure {
        Failure { kind, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Failure {
        Failure::new(Kind::Invalid, message)
    }

    /// Refuses the first of these unsupported features that the request uses. Ignoring one would give a wrong answer.
    pub fn refuse_any<const N: usize>(features: [(&str, bool); N]) -> Result<(), Failure> {
        match features.iter().find(|(_, used)| *used) {
            Some((feature, _)) => Err(Failure::invalid(format!("Tallow does not support {feature}. Leave it out."))),
            None => Ok(()),
        }
    }

    pub fn status(&self) -> StatusCode {
        match self.kind {
            Kind::Invalid | Kind::PromptTooLong { .. } => StatusCode::BAD_REQUEST,
            Kind::Upstream => StatusCode::BAD_GATEWAY,
            Kind::Unauthorized => StatusCode::UNAUTHORIZED,
            Kind::Forbidden => StatusCode::FORBIDDEN,
            Kind::NotFound | Kind::UnknownModel => StatusCode::NOT_FOUND,
            Kind::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::NotEnabled => StatusCode::NOT_IMPLEMENTED,
            Kind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Stalled => StatusCode::REQUEST_TIMEOUT,
            Kind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The HTTP response for this failure. `body` is the error in the dialect's format.
    pub fn respond(&self, body: Value) -> Response {
        let mut response = (self.status(), Json(body)).into_response();
        if self.kind == Kind::Unavailable {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let kind = match error {
            Error::PromptTooLong { tokens, window, .. } => Kind::PromptTooLong { tokens, window },
            Error::Invalid(_) | Error::Template(_) => Kind::Invalid,
            // These are about a model, a file or a window that the request named.
            Error::NotFound(_) | Error::Corrupt(_) | Error::Unsupported(_) | Error::OutOfMemory(_) => Kind::Invalid,
            Error::UnknownModel(_) => Kind::UnknownModel,
            Error::Download(_) => Kind::Upstream,
            Error::Busy | Error::Overloaded(_) => Kind::Unavailable,
            // Clients try again after a 500, and another sample may fit.
            Error::BrokeSchema(_) => Kind::Internal,
            Error::Stalled => Kind::Stalled,
            _ => {
                tracing::error!("a request failed: {error}");
                Kind::Internal
            }
        };
        Failure::new(kind, error.to_string())
    }
}

impl From<PathRejection> for Failure {
    fn from(rejection: PathRejection) -> Failure {
        Failure::invalid(rejection.body_text())
    }
}

/// Defines a dialect's `Error`, which its handlers return. The dialect must give it a method `body` for its JSON.
macro_rules! dialect_error {
    () => {
        pub struct Error(pub Failure);

        impl From<Failure> for Error {
            fn from(failure: Failure) -> Error {
                Error(failure)
            }
        }

        impl axum::response::IntoResponse for Error {
            fn into_response(self) -> axum::response::Response {
                self.0.respond(self.body())
            }
        }
    };
}
pub(super) use dialect_error;
