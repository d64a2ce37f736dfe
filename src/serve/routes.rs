//! The server's endpoints. They run on the HTTP thread, and never touch the device.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, mpsc},
};

use axum::{
    Extension, Json, Router,
    body::Body,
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
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    watch,
};

use super::{
    api_error::ApiError,
    catalog::Catalog,
    connections::{Activity, Answering},
    guard::Guard,
    intake::Intake,
    parameters::{Completion, Endpoint},
    places::{Place, Places},
    response::Responder,
};
use crate::{
    error::Error,
    infer::{self, Update},
    model::Model,
};

const KNOWN_ROUTES: &str =
    "this server answers only GET /v1/models, POST /v1/chat/completions and POST /v1/completions";

type Result<T> = std::result::Result<T, ApiError>;

/// A request on its way to the decoder.
pub struct Submission {
    pub model: Arc<Model>,
    pub request: infer::Request,
    /// It is closed once the client has left, and is to be dropped once the reply has ended.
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
    pub intake: Intake,
    pub places: Places,
}

impl Service {
    fn catalog(&self) -> Result<Arc<Catalog>> {
        let Some(catalog) = self.catalog.borrow().clone() else {
            let message = "the model's weights are not loaded yet";
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "model_loading", message));
        };
        Ok(catalog)
    }
}

pub fn router(service: Service) -> Router {
    let service = Arc::new(service);
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{name}", get(one_model))
        .route("/v1/chat/completions", post(complete_chat))
        .route("/v1/completions", post(complete_text))
        .fallback(unknown_url)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(service.clone(), admit))
        .with_state(service)
}

async fn unknown_url() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", KNOWN_ROUTES)
}

async fn wrong_method() -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", KNOWN_ROUTES)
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

async fn complete_chat(
    State(service): State<Arc<Service>>,
    Extension(activity): Extension<Activity>,
    body: Body,
) -> Result<Response> {
    complete(&service, Endpoint::Chat, activity, body).await
}

async fn complete_text(
    State(service): State<Arc<Service>>,
    Extension(activity): Extension<Activity>,
    body: Body,
) -> Result<Response> {
    complete(&service, Endpoint::Text, activity, body).await
}

async fn complete(service: &Service, endpoint: Endpoint, activity: Activity, body: Body) -> Result<Response> {
    let body = service.intake.receive(body).await?;
    let answering = activity.begin_answer();

    let catalog = service.catalog()?;
    let model = catalog.model.clone();
    let completion = service.intake.parse(body, move |bytes| Completion::parse(bytes, endpoint, &catalog)).await?;

    let most_tokens = completion.request.prompt.len() + completion.request.sampling.max_new_tokens;
    let (sender, updates) = unbounded_channel();
    let mut pending = PendingReply {
        held_back: VecDeque::new(),
        updates,
        responder: Responder::new(endpoint, &completion, model.tokenizer.clone()),
        streams_usage: completion.streams_usage,
        place: service.places.take(most_tokens),
        _answering: answering,
    };
    // If the server is stopping, the submission is dropped, which the pending reply then reports.
    let _ = service.submissions.send(Submission { model, request: completion.request, updates: sender });
    (service.wake)();

    pending.hold_back_while_refusable().await?;
    if completion.streams { Ok(pending.into_stream()) } else { pending.into_whole().await }
}

/// A reply that the decoder is still to finish. Dropping it frees the request's row.
struct PendingReply {
    /// The updates that came while the request had only a spare place.
    held_back: VecDeque<crate::Result<Update>>,
    updates: UnboundedReceiver<crate::Result<Update>>,
    responder: Responder,
    /// Whether a stream ends with a chunk that has the usage.
    streams_usage: bool,
    place: Place,
    _answering: Answering,
}

/// What one step of the decoder adds to a stream.
struct StreamStep {
    chunks: Vec<Value>,
    is_last: bool,
}

impl PendingReply {
    /// Waits until the request has a regular place, or its reply has ended. It fails if the request is displaced first.
    async fn hold_back_while_refusable(&mut self) -> Result<()> {
        let reply_end = async {
            while let Some(update) = self.updates.recv().await {
                self.held_back.push_back(update);
            }
        };
        tokio::select! {
            biased;
            () = reply_end => Ok(()),
            outcome = self.place.become_regular() => outcome,
        }
    }

    async fn next_update(&mut self) -> Result<Update> {
        if let Some(update) = self.held_back.pop_front() {
            return Ok(update?);
        }
        let Some(update) = self.updates.recv().await else {
            return Err(Error::failure("the server has stopped").into());
        };
        Ok(update?)
    }

    async fn into_whole(mut self) -> Result<Response> {
        let mut picked = Vec::new();
        loop {
            let update = self.next_update().await?;
            if let Some(token) = update.picked {
                picked.push(token);
            }
            if let Some(reply) = update.end {
                let whole = self.responder.whole(&reply?, &picked);
                return Ok(Json(whole).into_response());
            }
        }
    }

    fn into_stream(mut self) -> Response {
        let opening = stream::iter(self.responder.opening());
        // The pending reply is handed from step to step. After the last it is `None`, which ends the stream.
        let steps = stream::unfold(Some(self), |pending| async move {
            let mut pending = pending?;
            let step = match pending.next_step().await {
                Ok(step) => step,
                Err(error) => StreamStep { chunks: vec![error.body()], is_last: true },
            };
            let still_pending = if step.is_last { None } else { Some(pending) };
            Some((stream::iter(step.chunks), still_pending))
        });

        let chunks = opening.chain(steps.flatten());
        let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
        let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    async fn next_step(&mut self) -> Result<StreamStep> {
        let update = self.next_update().await?;
        let reply = update.end.transpose()?;
        let finish = reply.as_ref().map(|reply| reply.finish);

        let mut chunks = Vec::new();
        if let Some(chunk) = self.responder.chunk(&update.added.content, update.picked.as_slice(), finish) {
            chunks.push(chunk);
        }
        if let Some(reply) = &reply
            && self.streams_usage
        {
            chunks.push(self.responder.usage_chunk(reply));
        }
        Ok(StreamStep { chunks, is_last: reply.is_some() })
    }
}
