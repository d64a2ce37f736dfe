//! The server's endpoints. They run on the HTTP thread, and never touch the device.

use std::sync::{Arc, mpsc};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Path, Request, State},
    http::StatusCode,
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};
use tokio::sync::{
    mpsc::{UnboundedSender, unbounded_channel},
    watch,
};

use super::{
    api_error::ApiError,
    catalog::Catalog,
    connections::Activity,
    endpoint::Endpoint,
    guard::Guard,
    intake::Intake,
    parameters::Completion,
    pending::{ChoiceUpdate, PendingResponse},
    places::Places,
    request_log::{LogSink, RequestLog},
    response::Responder,
};
use crate::{infer, model::Model};

const HEALTH: &str = "/health";
const MODELS: &str = "/v1/models";
const ONE_MODEL: &str = "/v1/models/{name}";
const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
const KNOWN_ROUTES: &str =
    "this server answers only GET /health, GET /v1/models, POST /v1/chat/completions and POST /v1/completions";

type Result<T> = std::result::Result<T, ApiError>;

/// A request on its way to the decoder.
pub struct Submission {
    pub model: Arc<Model>,
    /// One for each choice of the response.
    pub rows: Vec<infer::Request>,
    /// It is closed once the client has left.
    pub updates: UnboundedSender<ChoiceUpdate>,
}

/// What the endpoints share.
pub struct Service {
    pub guard: Guard,
    /// `None` while there are no weights.
    pub catalog: watch::Receiver<Option<Arc<Catalog>>>,
    pub submissions: mpsc::Sender<Submission>,
    /// Tells the device's thread that a request has arrived.
    pub wake: Box<dyn Fn() + Send + Sync>,
    pub log: LogSink,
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
        .route(HEALTH, get(health))
        .route(MODELS, get(list_models))
        .route(ONE_MODEL, get(one_model))
        .route(CHAT, post(complete_chat))
        .route(TEXT, post(complete_text))
        .fallback(unknown_url)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(service.clone(), admit))
        .layer(from_fn_with_state(service.clone(), log_request))
        .with_state(service)
}

async fn unknown_url() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", KNOWN_ROUTES)
}

async fn wrong_method() -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", KNOWN_ROUTES)
}

async fn admit(State(service): State<Arc<Service>>, request: Request, next: Next) -> Result<Response> {
    service.guard.refuse_web_pages(request.headers())?;
    // What watches a server seldom has its key.
    if request.uri().path() != HEALTH {
        service.guard.check_key(request.headers())?;
    }
    Ok(next.run(request).await)
}

async fn log_request(State(service): State<Arc<Service>>, mut request: Request, next: Next) -> Response {
    let log = RequestLog::begin(service.log.clone(), request.method().as_str(), route_of(request.uri().path()));
    request.extensions_mut().insert(log.clone());

    let response = next.run(request).await;
    log.set_status(response.status());
    response
}

/// What the log has in place of a path, in which a client could have put anything.
fn route_of(path: &str) -> &'static str {
    if path.starts_with("/v1/models/") {
        return ONE_MODEL;
    }
    [HEALTH, MODELS, CHAT, TEXT].into_iter().find(|&route| route == path).unwrap_or("(an unknown path)")
}

async fn health(State(service): State<Arc<Service>>) -> Result<Response> {
    service.catalog()?;
    Ok(Json(json!({"status": "ok"})).into_response())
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
    Extension(log): Extension<RequestLog>,
    body: Body,
) -> Result<Response> {
    complete(&service, Endpoint::Chat, activity, log, body).await
}

async fn complete_text(
    State(service): State<Arc<Service>>,
    Extension(activity): Extension<Activity>,
    Extension(log): Extension<RequestLog>,
    body: Body,
) -> Result<Response> {
    complete(&service, Endpoint::Text, activity, log, body).await
}

async fn complete(
    service: &Service,
    endpoint: Endpoint,
    activity: Activity,
    log: RequestLog,
    body: Body,
) -> Result<Response> {
    let body = service.intake.receive(body).await?;
    // While this lives, the connection is not closed to make room for another.
    let answering = activity.begin_answer();

    let catalog = service.catalog()?;
    let mut completion = service.intake.parse(body, move |bytes| Completion::parse(bytes, endpoint, &catalog)).await?;
    // Places limit how many replies are running or waiting.
    let place = service.places.take(completion.choice_count(), completion.most_tokens())?;
    // A rule constrains the form of the reply, and has yet to be compiled.
    if let Some(rule) = completion.rule.take() {
        completion = service.intake.compilers.run(rule.bytes, move || completion.constrained_by(&rule)).await?;
    }

    let (sender, updates) = unbounded_channel();
    let mut pending = PendingResponse::new(updates, Responder::new(&completion), place, answering, log);
    let submission = Submission { model: completion.model.clone(), rows: completion.rows(), updates: sender };
    // If the server is stopping, the submission is dropped, which the pending response then reports.
    let _ = service.submissions.send(submission);
    (service.wake)();

    // A request that found the regular places taken has a spare one, from which it may yet be displaced. So nothing is
    // sent until it has a regular place or has ended.
    pending.hold_back_while_refusable().await?;
    if completion.streams { Ok(pending.into_stream()) } else { pending.into_whole().await }
}
