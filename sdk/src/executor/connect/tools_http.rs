//! The HTTP client beneath rmcp. rmcp logs the errors that it is given, and an endpoint's refusal may repeat
//! the token, so here each is cut down to its status.

use std::collections::HashMap;
use std::sync::Arc;

use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::ClientJsonRpcMessage;
use rmcp::transport::common::client_side_sse::BoxedSseResponse;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
};

pub(super) type HttpError = StreamableHttpError<reqwest::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;

#[derive(Clone)]
pub(super) struct DiscreetHttp(reqwest::Client);

impl DiscreetHttp {
    pub(super) fn new(client: reqwest::Client) -> Self {
        Self(client)
    }
}

fn without_quotes(error: HttpError) -> HttpError {
    let status = match error {
        HttpError::AuthRequired(_) => "HTTP 401".to_owned(),
        HttpError::InsufficientScope(_) => "HTTP 403".to_owned(),
        HttpError::UnexpectedServerResponse(text) if text.starts_with("HTTP ") => {
            format!("{text:.8}")
        }
        HttpError::UnexpectedServerResponse(_) => "a malformed answer".to_owned(),
        other => return other,
    };
    HttpError::UnexpectedServerResponse(status.into())
}

impl StreamableHttpClient for DiscreetHttp {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session_id: Option<Arc<str>>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, HttpError> {
        self.0.post_message(uri, message, session_id, token, headers).await.map_err(without_quotes)
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session_id: Arc<str>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<(), HttpError> {
        self.0.delete_session(uri, session_id, token, headers).await.map_err(without_quotes)
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session_id: Option<Arc<str>>,
        last_event_id: Option<String>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<BoxedSseResponse, HttpError> {
        self.0
            .get_stream(uri, session_id, last_event_id, token, headers)
            .await
            .map_err(without_quotes)
    }
}
