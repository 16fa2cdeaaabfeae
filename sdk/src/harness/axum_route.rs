//! The harness as a route of an axum 0.8 app.

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{MethodRouter, get};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::Harness;
use super::serve::{Admitted, UPGRADE_TIMEOUT, refusal};
use crate::Result;

impl Harness {
    /// A route on which executors connect: `Router::new().route("/executors", harness.axum_route()?)`.
    /// Have the server set `TCP_NODELAY`, or deltas can wait for the network's acks.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid) if there is no token or authenticator.
    pub fn axum_route<S: Clone + Send + Sync + 'static>(&self) -> Result<MethodRouter<S>> {
        self.0.gate.require_a_way_in()?;
        self.0.start_upkeep();
        let harness = self.clone();
        Ok(get(move |request| harness.clone().upgrade_request(request)))
    }

    async fn upgrade_request(self, mut request: Request) -> Response {
        let upgrading = hyper::upgrade::on(&mut request);
        let request = request.map(drop);
        let verdict = timeout(UPGRADE_TIMEOUT, self.0.judge_upgrade(&request, None)).await;
        let response = match verdict.unwrap_or(Err(StatusCode::SERVICE_UNAVAILABLE)) {
            Ok(Admitted { response, identity, protocol }) => {
                tokio::spawn(async {
                    if let Ok(upgraded) = upgrading.await {
                        let stream = Box::new(TokioIo::new(upgraded));
                        self.0.serve_upgraded(stream, Vec::new(), identity, protocol).await;
                    }
                });
                response
            }
            Err(status) => refusal(status),
        };
        response.map(|()| Body::empty())
    }
}
