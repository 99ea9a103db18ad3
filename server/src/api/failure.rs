//! Why a request was not answered, before a dialect spells it.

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
    /// Loading, or the queue or the memory for requests is full. Worth retrying.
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

    /// Refuses the first of `features` that a request uses. Each is one whose neglect would make the answer wrong.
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

    /// The response that carries a dialect's spelling of this failure.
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

/// Defines a dialect's `Error`, which handlers return. The dialect gives it a method `body` that spells it.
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
