//! The server's endpoints. They run on the HTTP thread, and never touch the device.

use std::{
    convert::Infallible,
    sync::{Arc, mpsc},
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, Bytes, HttpBody, to_bytes},
    extract::{Path, Request, State},
    http::StatusCode,
    middleware::{Next, from_fn_with_state},
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
    routing::{get, post},
};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::{
    OwnedSemaphorePermit, Semaphore,
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    watch,
};

use super::{
    api_error::ApiError,
    catalog::Catalog,
    guard::Guard,
    parameters::{Completion, Endpoint},
    response::Responder,
};
use crate::{
    error::Error,
    infer::{self, Update},
    model::Model,
};

const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// The most requests that may be running or waiting.
pub const MAX_REQUESTS: usize = 256;

type Result<T> = std::result::Result<T, ApiError>;

/// A request on its way to the decoder.
pub struct Submission {
    pub model: Arc<Model>,
    pub request: infer::Request,
    /// It is closed once the client has left.
    pub updates: UnboundedSender<crate::Result<Update>>,
}

/// What the endpoints share.
pub struct Service {
    pub guard: Guard,
    /// `None` while there are no weights.
    pub catalog: watch::Receiver<Option<Arc<Catalog>>>,
    pub submissions: mpsc::Sender<Submission>,
    /// Tells the device's thread that a request has arrived.
    pub wake: Box<dyn Fn() + Send + Sync>,
    /// One permit for each request that may be running or waiting.
    pub permits: Arc<Semaphore>,
}

impl Service {
    fn catalog(&self) -> Result<Arc<Catalog>> {
        let loading = || {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "model_loading", "the model's weights are not loaded yet")
        };
        self.catalog.borrow().clone().ok_or_else(loading)
    }
}

pub fn router(service: Service) -> Router {
    let service = Arc::new(service);
    let unknown = "this server answers only GET /v1/models, POST /v1/chat/completions and POST /v1/completions";
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{name}", get(one_model))
        .route("/v1/chat/completions", post(|State(service), body| complete(service, Endpoint::Chat, body)))
        .route("/v1/completions", post(|State(service), body| complete(service, Endpoint::Text, body)))
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, "unknown_url", unknown))
        .method_not_allowed_fallback(async move || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", unknown)
        })
        .layer(from_fn_with_state(service.clone(), admit))
        .with_state(service)
}

async fn admit(State(service): State<Arc<Service>>, request: Request, next: Next) -> Result<Response> {
    service.guard.admit(request.headers())?;
    Ok(next.run(request).await)
}

fn model_object(name: &str, catalog: &Catalog) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "loradeck", "max_model_len": catalog.context()})
}

async fn list_models(State(service): State<Arc<Service>>) -> Result<Json<Value>> {
    let catalog = service.catalog()?;
    let models: Value = catalog.names().iter().map(|name| model_object(name, &catalog)).collect();
    Ok(Json(json!({"object": "list", "data": models})))
}

async fn one_model(State(service): State<Arc<Service>>, Path(name): Path<String>) -> Result<Json<Value>> {
    let catalog = service.catalog()?;
    catalog.ensure_has(&name)?;
    Ok(Json(model_object(&name, &catalog)))
}

async fn read_body(body: Body) -> Result<Bytes> {
    let too_large = || {
        let message = format!("the body is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let read = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, MAX_BODY_BYTES)).await;
    read.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body did not arrive in time"))?
        .map_err(|_| too_large())
}

/// A request's row in the decoder. Dropping it frees the row.
struct PendingReply {
    updates: UnboundedReceiver<crate::Result<Update>>,
    responder: Responder,
    _permit: OwnedSemaphorePermit,
}

async fn complete(service: Arc<Service>, endpoint: Endpoint, body: Body) -> Result<Response> {
    let full = |_| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "queue_full",
            format!("{MAX_REQUESTS} requests are running or waiting; try again later"),
        )
    };
    let permit = service.permits.clone().try_acquire_owned().map_err(full)?;
    let (body, catalog) = (read_body(body).await?, service.catalog()?);
    let model = catalog.model.clone();
    let parsed = tokio::task::spawn_blocking(move || Completion::parse(&body, endpoint, &catalog)).await;
    let completion = parsed.map_err(Error::failure)??;
    let (sender, updates) = unbounded_channel();
    let row = PendingReply {
        updates,
        responder: Responder::new(endpoint, &completion, model.tokenizer.clone()),
        _permit: permit,
    };
    // If the server is stopping, the submission is dropped, which the row then reports.
    let _ = service.submissions.send(Submission { model, request: completion.request, updates: sender });
    (service.wake)();
    if completion.streams { Ok(row.stream(completion.streams_usage)) } else { row.whole().await }
}

impl PendingReply {
    async fn next(&mut self) -> Result<Update> {
        Ok(self.updates.recv().await.ok_or_else(|| Error::failure("the server has stopped"))??)
    }

    async fn whole(mut self) -> Result<Response> {
        let mut picked = Vec::new();
        loop {
            let update = self.next().await?;
            picked.extend(update.picked);
            if let Some(reply) = update.end.transpose()? {
                return Ok(Json(self.responder.whole(&reply, &picked)).into_response());
            }
        }
    }

    /// The chunks for the next step, and whether more will follow.
    async fn next_chunks(&mut self, with_usage: bool) -> Result<(Vec<Value>, bool)> {
        let Update { picked, text, end, .. } = self.next().await?;
        let reply = end.transpose()?;
        let chunk = self.responder.chunk(&text, picked.as_slice(), reply.as_ref().map(|reply| reply.finish));
        let usage = reply.as_ref().filter(|_| with_usage).map(|reply| self.responder.usage_chunk(reply));
        Ok((chunk.into_iter().chain(usage).collect(), reply.is_none()))
    }

    fn stream(mut self, with_usage: bool) -> Response {
        let opening = stream::iter(self.responder.opening());
        let steps = stream::unfold(Some(self), move |row| async move {
            let mut row = row?;
            let (chunks, goes_on) =
                row.next_chunks(with_usage).await.unwrap_or_else(|error| (vec![error.body()], false));
            Some((stream::iter(chunks), goes_on.then_some(row)))
        });
        let lines =
            opening.chain(steps.flatten()).map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
        Sse::new(lines.map(|line| Ok::<_, Infallible>(Event::default().data(line))))
            .keep_alive(KeepAlive::default())
            .into_response()
    }
}
