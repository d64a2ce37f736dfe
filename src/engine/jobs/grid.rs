//! The Mixer's grid: greedy replies to a few prompts in each of several columns, generated in one batch.
//!
//! A column is the mix with the selected slider at one scale, or the base model with one of a new slider's sentences.
//!
//! An example is in the mix's prompt format. A general prompt has the chat template alone, since the system prompt or the
//! `prompt_template` of a task would turn it into an example of that task.

use std::sync::Arc;

use tracing::error;

use super::{
    Jobs, Slot, Workspace,
    probe_reply::{ProbeReply, ReplySoFar},
};
use crate::{
    cache::Cache,
    config::{self, Selector, SliderSentences, TrainConfig},
    data::{Encoder, general::measuring_prompts},
    engine::{
        loaded_model::LoadedModel,
        protocol::{Event, Grid, GridCell, GridRequest, GridRow, MixerState},
        scheduler::{Job, JobStatus, Priority},
        shared::SharedState,
    },
    error::{Error, Result, input_error},
    graph::Pause,
    infer::{Probe, PromptFormat, Runner, SharedDecoder},
    random::Key,
    runs::SliderRun,
};

/// As many as a terminal of 24 lines can show.
const PROMPTS_ON_A_PAGE: usize = 3;
/// A reply's content is cut off after this many tokens. Its length is shown, so this is more than a preview has.
const MAX_CONTENT_TOKENS: usize = 160;

/// The scales of a slider that has been trained at −1 too.
const TWO_SIDED_SCALES: [f64; 5] = [-1.0, -0.5, 0.0, 0.5, 1.0];
const ONE_SIDED_SCALES: [f64; 5] = [0.0, 0.25, 0.5, 1.0, 1.5];

/// The replies that have ended, by the version of the model and by the prompt's tokens.
pub type Replies = Cache<GridCell>;

struct Column {
    scale: f64,
    runner: Runner,
    /// The version of the runner's weights and scales.
    version: Key,
    /// The system prompt that a general prompt gets.
    system_prompt: Option<String>,
}

#[derive(Clone, Debug)]
enum Prompt {
    Example(Probe),
    General(String),
}

/// A reply that has not ended.
struct GrowingCell {
    row: usize,
    column: usize,
    key: Key,
    reply: ProbeReply,
}

struct GridJob {
    columns: Vec<Column>,
    prompts: Vec<Prompt>,
    /// The mix's prompt format.
    config: TrainConfig,
    encoder: Arc<Encoder>,
    shown: Grid,
    /// `None` until the first step.
    growing: Option<Vec<GrowingCell>>,
}

/// Starts the grid that a viewer asks for, unless it is under way or on screen.
pub fn follow(jobs: &mut Jobs, shared: &SharedState, loaded: &LoadedModel, state: &MixerState, request: &GridRequest) {
    let Some(state_hash) = state.grid_hash() else {
        jobs.cancel(Slot::Grid);
        return;
    };

    match GridJob::new(loaded, state, request, state_hash) {
        Ok(job) => {
            let key = job.key();
            if !jobs.has(Slot::Grid, key) {
                jobs.start_keyed(Slot::Grid, key, job);
            }
        }
        Err(error) => {
            jobs.cancel(Slot::Grid);
            show_failure(shared, state_hash, error);
        }
    }
}

fn show_failure(shared: &SharedState, state_hash: Key, error: Error) {
    error!("the grid failed: {error}");
    shared.publish(Event::Grid(Grid { state_hash, failure: Some(error.to_string()), ..Grid::default() }.into()));
}

/// The base model as it is told `less`, nothing, and `more`.
fn columns_of_sentences(sentences: &SliderSentences, loaded: &LoadedModel) -> Vec<Column> {
    let base = loaded.base();
    let column = |scale: f64, sentence: Option<&String>| Column {
        scale,
        runner: base.base_runner(),
        version: base.base_version(),
        system_prompt: sentence.cloned(),
    };

    let mut columns = Vec::new();
    if let Some(less) = &sentences.less {
        columns.push(column(-1.0, Some(less)));
    }
    columns.push(column(0.0, None));
    columns.push(column(1.0, Some(&sentences.more)));
    columns
}

/// The mix at five scales of a slider. `from_words` is the run of its adapter, if that was made from sentences.
fn columns_of_scales(slider: &Selector, from_words: Option<&SliderRun>, loaded: &LoadedModel) -> Result<Vec<Column>> {
    let adapted = &loaded.adapted;
    let is_two_sided = from_words.is_some_and(|run| run.sentences.less.is_some());
    let scales = if is_two_sided { TWO_SIDED_SCALES } else { ONE_SIDED_SCALES };

    let mut columns = Vec::new();
    for scale in scales {
        let mut mix = adapted.mix.clone();
        mix.set(slider, scale)?;
        columns.push(Column {
            scale,
            runner: adapted.runner_at(&mix)?,
            version: adapted.version_at(&mix),
            // A slider from words is shown under the system prompt that it was trained under.
            system_prompt: from_words.and_then(|run| run.system_prompt.clone()),
        });
    }
    Ok(columns)
}

/// What the grid's columns vary.
#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Sentences,
    SliderFromWords,
    Adapter,
}

/// All the prompts, a page at a time. Those that the slider is meant for come first, led by any that the user has typed.
fn pages_of_prompts(loaded: &LoadedModel, typed: Option<&String>, subject: Subject) -> Result<Vec<Vec<Prompt>>> {
    let mut examples: Vec<_> = loaded.probes().iter().cloned().map(Prompt::Example).collect();
    if subject == Subject::Sentences {
        // An example has the system prompt of its own task, and a slider is not trained on it.
        examples.clear();
    }

    let is_from_words = subject != Subject::Adapter;
    let general: Vec<_> = measuring_prompts().map(|text| Prompt::General(text.into())).collect();
    let [mut first, second] = if is_from_words { [general, examples] } else { [examples, general] };

    if let Some(text) = typed {
        let prompt = if is_from_words {
            Prompt::General(text.clone())
        } else {
            Prompt::Example(Probe::given(&config::Probe::Prompt(text.clone()), &loaded.prompts.encoder)?)
        };
        first.insert(0, prompt);
    }

    let pages = first.chunks(PROMPTS_ON_A_PAGE).chain(second.chunks(PROMPTS_ON_A_PAGE));
    Ok(pages.map(<[Prompt]>::to_vec).collect())
}

impl Prompt {
    fn text(&self) -> &str {
        match self {
            Self::Example(probe) => &probe.input,
            Self::General(text) => text,
        }
    }

    /// Its tokens. The system prompt for general prompts is that of `general_encoder`, or else is `in_message`.
    fn ids(&self, general_encoder: &Encoder, in_message: Option<&str>) -> Result<Vec<u32>> {
        match self {
            Self::Example(probe) => Ok(probe.prompt.clone()),
            Self::General(text) => {
                let limit = general_encoder.tokenizer.context.unwrap_or(usize::MAX);
                let message = match in_message {
                    Some(system_prompt) => SliderSentences::before_message(system_prompt, text),
                    None => text.clone(),
                };
                let ids = general_encoder.prompt_within(&message, limit)?;
                ids.ok_or_else(|| input_error!("the prompt is longer than the model's context, {limit} tokens"))
            }
        }
    }
}

impl GridJob {
    fn new(loaded: &LoadedModel, state: &MixerState, request: &GridRequest, state_hash: Key) -> Result<Self> {
        let mut columns = Vec::new();
        let mut subject = Subject::Sentences;
        if let Some(sentences) = &request.sentences {
            if loaded.prompts.encoder.template_source().is_none() {
                let error = input_error!("a sentence is given as a system prompt, and this model has no chat template");
                return Err(error.note("Take a model that follows instructions, or set `chat_template`."));
            }
            columns = columns_of_sentences(sentences, loaded);
        } else if let Some(slider) = &state.slider {
            let entry = state.mix.adapters.get(&slider.adapter);
            let from_words = entry.and_then(|entry| SliderRun::of_adapter(&entry.path));
            columns = columns_of_scales(slider, from_words.as_ref(), loaded)?;
            subject = if from_words.is_some() { Subject::SliderFromWords } else { Subject::Adapter };
        }

        let mut all_pages = pages_of_prompts(loaded, state.typed.as_ref(), subject)?;
        let pages = all_pages.len();
        let page = request.page.rem_euclid(pages as isize) as usize;
        let prompts = all_pages.swap_remove(page);

        let mut rows = Vec::new();
        for prompt in &prompts {
            rows.push(GridRow { prompt: prompt.text().into(), cells: vec![GridCell::default(); columns.len()] });
        }
        let scales = columns.iter().map(|column| column.scale).collect();
        Ok(Self {
            columns,
            prompts,
            config: loaded.prompts.experiment.train.clone(),
            encoder: loaded.prompts.encoder.clone(),
            shown: Grid { state_hash, page, pages, scales, rows, failure: None },
            growing: None,
        })
    }

    /// A hash of all that it shows. The selected slider's own value is no part of that.
    fn key(&self) -> Key {
        let format = PromptFormat::of_config(&self.config);
        let mut key = self.shown.state_hash.named(&format!("{:?} {format:?}", self.prompts));
        for column in &self.columns {
            key = key.with(column.version.0);
        }
        key
    }

    /// Shows the replies that are known, and gives all the others to the decoder.
    fn begin_replies(&mut self, known: &Replies, decoder: &mut SharedDecoder) -> Result<Vec<GrowingCell>> {
        let mut growing = Vec::new();
        let mut encoder = self.encoder.clone();
        for (column, Column { runner, version, system_prompt, .. }) in self.columns.iter().enumerate() {
            // Under a template with no system role, it comes before the message, as it does for a teacher.
            let mut system_prompt = system_prompt.clone();
            let in_message = system_prompt.take_if(|_| !encoder.has_system_role());
            if encoder.system_prompt != system_prompt {
                let config = TrainConfig { system_prompt, ..self.config.clone() };
                encoder = Arc::new(encoder.for_config(&config)?);
            }

            for (row, prompt) in self.prompts.iter().enumerate() {
                let ids = prompt.ids(&encoder, in_message.as_deref())?;
                let key = version.named(&format!("{ids:?} {:?}", encoder.stops));
                if let Some(cell) = known.get(key) {
                    self.shown.rows[row].cells[column] = cell.clone();
                    continue;
                }
                let reply = ProbeReply::begin_in_batch(ids, MAX_CONTENT_TOKENS, runner, &encoder, decoder);
                growing.push(GrowingCell { row, column, key, reply });
            }
        }
        Ok(growing)
    }
}

fn cell_of(ReplySoFar { ids, reply }: &ReplySoFar) -> GridCell {
    let has_stop_token = reply.done && !reply.is_cut;
    GridCell { reply: reply.clone(), tokens: ids.len().saturating_sub(usize::from(has_stop_token)) }
}

impl Job<Workspace> for GridJob {
    /// Its replies take longer than a training step, so a run would outdate them before they had ended.
    fn priority(&self) -> Priority {
        Priority::Idle
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        let Some(growing) = &mut self.growing else {
            self.growing = Some(self.begin_replies(&workspace.grid_replies, &mut workspace.decoder)?);
            workspace.shared.publish(Event::Grid(self.shown.clone().into()));
            return Ok(JobStatus::Unfinished);
        };
        if growing.is_empty() {
            return Ok(JobStatus::Finished);
        }

        workspace.decoder.step(pause)?;
        for cell in growing.iter_mut() {
            cell.reply.read_updates()?;
            let shown = cell_of(&cell.reply.so_far);
            if shown.reply.done {
                workspace.grid_replies.insert(cell.key, shown.clone());
            }
            self.shown.rows[cell.row].cells[cell.column] = shown;
        }
        // A reply that has been cut off leaves the decoder when it is dropped.
        growing.retain(|cell| !cell.reply.so_far.reply.done);

        workspace.shared.publish(Event::Grid(self.shown.clone().into()));
        Ok(JobStatus::Unfinished)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        show_failure(&workspace.shared, self.shown.state_hash, error);
    }
}
