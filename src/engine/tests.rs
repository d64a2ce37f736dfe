//! Tests of how the jobs share the device with each other and with a run. The test's thread is the device thread.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    sync::{Arc, atomic::Ordering::SeqCst, mpsc},
    time::Duration,
};

use serde_json::json;
use tempfile::TempDir;

use super::{
    accepted::Accepted,
    device_thread::DeviceThread,
    jobs::Slot,
    protocol::{
        self, Command, Event, Focus, Grid, GridRequest, MixerState, Notice, Preview, ResultsRequest, Scored,
        SetFigures, Severity, Task,
    },
    scheduler::Training,
    shared::SharedState,
    supervisor::RunSupervisor,
};
use crate::{
    adapter::file::WEIGHTS,
    config::{Experiment, Mix, MixEntry, Selector, SliderSentences},
    data::Record,
    eval::Quantity,
    export::{self, Format},
    files::TensorFile,
    infer::{Request, Sampling, generate_one},
    report::Silent,
    serve,
    session::{MemoryCheck, RunRequest, RunStart, Setup, train},
    testing::{case, experiment, plan},
    train::{Outcome, TrainEvent, Trainer},
};

/// A worker with one viewer, and without its socket or its planner.
struct Bench {
    shared: Arc<SharedState>,
    device: DeviceThread,
    folder: TempDir,
}

/// The losses on the probe and on a set.
#[derive(Debug, PartialEq)]
struct Figures {
    mix: [f64; 2],
    base: [f64; 2],
}

/// Writes a train.yaml for a short run on this model, and loads the folder's experiment.
fn experiment_in(folder: &Path, model: &str) -> Experiment {
    let rows = case("data/pairs/train.jsonl");
    let config = json!({"base_model": model, "data_dir": rows, "device": "cpu", "max_steps": 2, "learning_rate": 0.01});
    fs::write(folder.join("train.yaml"), config.to_string()).unwrap();
    Experiment::load(folder).unwrap()
}

impl Bench {
    fn new(settings: &[&str]) -> Self {
        let rows = format!("data_dir={}", case("data/pairs/train.jsonl"));
        Self::of(&experiment("llama", &[&[&rows, "val_share=0.5", "eval_on_start=false"], settings].concat()))
    }

    fn of(experiment: &Experiment) -> Self {
        let shared = Arc::new(SharedState::default());
        shared.viewers.store(1, SeqCst);
        let mut device = DeviceThread::new(shared.clone());
        device.use_config(Accepted::new(Setup::of_plan(plan(experiment))).unwrap());

        let mut bench = Self { shared, device, folder: tempfile::tempdir().unwrap() };
        bench.finish_jobs();
        bench
    }

    fn finish_jobs(&mut self) {
        while self.device.work(Training::Absent, &mut || false) {}
    }

    fn show_mixer(&self, scale: f64) {
        self.show_adapter(MixEntry { scale, ..MixEntry::new(case("adapters/llama-lora")) });
    }

    fn show_adapter(&self, entry: MixEntry) {
        self.show_mix(Mix { adapters: [("a".to_owned(), entry)].into(), ..Mix::default() });
    }

    fn show_mix(&self, mix: Mix) {
        self.shared
            .receive(Command::MixerState(MixerState { mix, focus: Focus::Mixer, ..MixerState::default() }.into()));
    }

    /// The Mixer's figures for a run's adapter, or for no adapter.
    fn figures_of(&mut self, run: Option<&Path>) -> Figures {
        match run {
            Some(run) => self.show_adapter(MixEntry::new(run.to_string_lossy())),
            None => self.show_mix(Mix::default()),
        }
        self.finish_jobs();

        let scores = self.preview().scores.unwrap();
        let set = self.sets().remove(0);
        let [mix, base] = [set.mix, set.base].map(|figures| figures.values.value(Quantity::Loss).unwrap());
        Figures { mix: [scores.loss.into(), mix], base: [scores.base_loss.into(), base] }
    }

    fn sets(&self) -> Vec<SetFigures> {
        self.latest(|event| if let Event::SetFigures(sets) = event { Some(sets) } else { None })
    }

    /// Changes the Mixer's state as a key would.
    fn edit_mixer(&self, edit: impl FnOnce(&mut MixerState)) {
        let mut state = self.shared.inbox().mixer_state.clone();
        edit(&mut state);
        self.shared.receive(Command::MixerState(state.into()));
    }

    fn open_run(&self) -> Trainer {
        let setup = &self.device.accepted().unwrap().setup;
        let folder = Some(self.folder.path().join("run"));
        let start =
            RunStart::claim(RunRequest::New { experiment: setup.experiment.clone().into(), folder }, &Silent).unwrap();
        let plan = start.plan(Some(setup), MemoryCheck::Ignore).unwrap();
        self.shared.inbox().running = true;
        start.open(plan, None).unwrap()
    }

    fn latest<T>(&self, pick: impl Fn(Event) -> Option<T>) -> T {
        let events = self.shared.events_after(0);
        events.iter().find_map(|event| pick(protocol::parse(&event.line).unwrap())).unwrap()
    }

    fn preview(&self) -> Preview {
        self.latest(|event| if let Event::Preview(preview) = event { Some(*preview) } else { None })
    }

    /// Asks for the grid along the slider of an adapter that is at `scale`.
    fn show_grid(&self, scale: f64, request: GridRequest) {
        let entry = MixEntry { scale, ..MixEntry::new(case("adapters/llama-lora")) };
        let mix = Mix { adapters: [("a".to_owned(), entry)].into(), ..Mix::default() };
        let slider = Some(Selector::adapter("a"));
        let state = MixerState { mix, slider, focus: Focus::Mixer, grid: Some(request), ..MixerState::default() };
        self.shared.receive(Command::MixerState(state.into()));
    }

    fn grid(&self) -> Grid {
        self.latest(|event| if let Event::Grid(grid) = event { Some(*grid) } else { None })
    }

    /// Asserts that a cell of the grid begins as the reply that is generated alone, with these settings and this scale.
    #[track_caller]
    fn assert_cell_is_reply(&self, row: usize, column: usize, settings: &[&str], scale: f64) {
        const TOKENS: usize = 12;
        let grid = self.grid();
        let encoder = Setup::of_model(&experiment("llama", settings), None, &Silent).unwrap().encoder;
        let prompt = encoder.prompt(&grid.rows[row].prompt, &Record::new()).unwrap();

        let mut adapted = self.device.loaded.as_ref().unwrap().adapted.clone();
        adapted.set_scale("a", None, scale).unwrap();
        let request = Request::reply(prompt, adapted.runner().attached, &encoder, Sampling::greedy(TOKENS));
        let alone = generate_one(&adapted.model, request, &Silent).unwrap().parts.content;

        // The last token may end inside a character.
        let start = alone.trim_end_matches('\u{fffd}').trim_end();
        let shown = &grid.rows[row].cells[column].reply.parts.content;
        assert!(!start.is_empty() && shown.starts_with(start), "{shown:?} does not begin with {start:?}");
    }

    fn last_notice(&self) -> Notice {
        self.latest(|event| if let Event::Notices(mut notices) = event { notices.pop() } else { None })
    }

    /// How many layers the jobs compute until they are finished.
    fn count_layers(&mut self) -> usize {
        let mut layers = 0;
        let mut count = || {
            layers += 1;
            false
        };
        while self.device.work(Training::Absent, &mut count) {}
        layers
    }
}

#[test]
fn a_slider_that_comes_back_computes_nothing_again() {
    let mut bench = Bench::new(&[]);
    bench.show_mixer(1.0);
    assert!(bench.count_layers() > 0);
    let first = bench.preview();
    assert!(first.mix.done && first.base.done && first.scores.is_some());

    bench.show_mixer(0.5);
    assert!(bench.count_layers() > 0);
    assert_ne!(bench.preview().scores, first.scores);

    bench.show_mixer(1.0);
    assert_eq!(bench.count_layers(), 0);
    assert_eq!(bench.preview(), first);
}

#[test]
fn losses_come_before_drift_and_that_before_replies_which_go_on_through_other_keys() {
    let mut bench = Bench::new(&[]);
    bench.show_mixer(1.0);
    let mut order = Vec::new();
    for step in 1.. {
        if !bench.device.work(Training::Absent, &mut || false) {
            break;
        }
        // No reply would end if each of these began it again.
        if step % 40 == 0 {
            bench.edit_mixer(|state| state.author += 1);
        }
        assert!(step < 5000);
        if step > 3 && !bench.device.jobs.is_running(Slot::Preview) && !bench.device.jobs.is_running(Slot::SetLosses) {
            for quantity in bench.sets().into_iter().flat_map(|set| set.mix.measured) {
                if !order.contains(&quantity) {
                    order.push(quantity);
                }
            }
        }
    }
    assert_eq!(order, [Quantity::Loss, Quantity::Drift, Quantity::Metric, Quantity::Length]);
}

#[test]
fn a_sliders_experiment_has_the_general_prompts_as_its_examples_and_its_only_set() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({"base_model": case("models/llama"), "objective": "slider", "slider": {"more": "Be brief."}});
    fs::write(folder.path().join("train.yaml"), config.to_string()).unwrap();
    let mut bench = Bench::of(&Experiment::load(folder.path()).unwrap());
    bench.show_mixer(1.0);

    // The whole of a long reply comes before any set's figure.
    while !bench.device.jobs.is_running(Slot::Preview) {
        bench.device.work(Training::Absent, &mut || false);
    }
    while bench.device.jobs.is_running(Slot::Preview) {
        bench.device.work(Training::Absent, &mut || false);
    }
    assert!(bench.device.jobs.is_running(Slot::SetLosses));
    bench.finish_jobs();

    let preview = bench.preview();
    assert!(!preview.has_reference && preview.mix.done && preview.input.contains("autumn"), "{preview:?}");
    let [general] = &bench.sets()[..] else { panic!("{:?}", bench.sets()) };
    assert_eq!(general.mix.measured, [Quantity::Length, Quantity::Drift]);
    assert!(general.mix.values.value(Quantity::Drift) > Some(0.0));
}

#[test]
fn a_reward_program_runs_only_when_asked_and_its_failure_spoils_no_other_figure() {
    let folder = tempfile::tempdir().unwrap();
    let script = "touch started; while read -r line; do case $line in *autumn*) echo oops;; *) echo 2;; esac; done";
    fs::write(folder.path().join("reward.sh"), script).unwrap();
    let experiment = experiment_in(folder.path(), &case("models/llama"));
    let rewards = "[{type: command, command: sh reward.sh, weight: 0.5}]";
    let mut bench = Bench::of(&experiment.with("eval_rewards", rewards).unwrap());
    bench.show_mix(Mix::default());
    bench.finish_jobs();
    assert!(bench.sets().iter().all(|set| set.awaits_program && set.mix.measured.contains(&Quantity::Length)));
    assert!(!folder.path().join("started").exists());

    bench.edit_mixer(|state| state.runs_programs = true);
    bench.finish_jobs();
    let [rows, general] = &bench.sets()[..] else { panic!() };
    assert_eq!(rows.mix.values.value(Quantity::Reward), Some(1.0));
    assert!(general.reward_failure.as_ref().unwrap().contains("oops"), "{general:?}");
    assert!(general.failure.is_none() && general.mix.values.value(Quantity::Length).is_some());
}

#[test]
fn the_grid_is_one_batch_in_which_each_reply_has_its_own_scale() {
    let with_system_prompt = ["system_prompt=Be brief."];
    let mut bench = Bench::new(&with_system_prompt);
    bench.show_grid(1.0, GridRequest::default());
    let mut steps = 0;
    while bench.device.work(Training::Absent, &mut || false) {
        steps += 1;
    }

    let grid = bench.grid();
    assert_eq!(grid.scales, [0.0, 0.25, 0.5, 1.0, 1.5]);
    let cells: Vec<_> = grid.rows.iter().flat_map(|row| &row.cells).collect();
    assert!(cells.len() == 15 && cells.iter().all(|cell| cell.reply.done));
    // A step is one pass, which would give only one token if the replies were written in turn.
    let tokens: usize = cells.iter().map(|cell| cell.tokens).sum();
    assert!(steps < tokens / 5, "{steps} steps for {tokens} tokens");
    for (column, &scale) in grid.scales.iter().enumerate() {
        bench.assert_cell_is_reply(1, column, &with_system_prompt, scale);
    }

    // The slider's own value is no part of the grid.
    bench.show_grid(0.3, GridRequest::default());
    assert_eq!(bench.count_layers(), 0);

    // The last page has general prompts, which get no system prompt.
    bench.show_grid(0.3, GridRequest { page: -1, sentences: None });
    bench.finish_jobs();
    assert_eq!(bench.grid().page + 1, bench.grid().pages);
    bench.assert_cell_is_reply(0, 3, &[], 1.0);
}

#[test]
fn sentences_are_tried_on_the_base_model_as_its_only_system_prompt() {
    let mut bench = Bench::new(&["system_prompt=Clean up the text."]);
    let sentences = SliderSentences { more: "Be brief.".into(), less: Some("Say more.".into()) };
    bench.show_grid(1.0, GridRequest { page: 0, sentences: Some(sentences) });
    bench.finish_jobs();

    assert_eq!(bench.grid().scales, [-1.0, 0.0, 1.0]);
    bench.assert_cell_is_reply(0, 0, &["system_prompt=Say more."], 0.0);
    bench.assert_cell_is_reply(0, 1, &[], 0.0);
    bench.assert_cell_is_reply(0, 2, &["system_prompt=Be brief."], 0.0);

    let sentences = SliderSentences { more: "Be brief.".into(), less: None };
    bench.show_grid(1.0, GridRequest { page: -1, sentences: Some(sentences) });
    bench.finish_jobs();
    bench.assert_cell_is_reply(0, 1, &["system_prompt=Be brief."], 0.0);
}

#[test]
fn sentences_are_tried_under_a_template_that_refuses_a_system_message() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("template.jinja");
    let template = "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No.') }}{% endif %}\
                    {{ m.content }}{{ eos_token }}{% endfor %}";
    fs::write(&file, template).unwrap();

    let mut bench = Bench::new(&[&format!("chat_template={}", file.display())]);
    let sentences = SliderSentences { more: "A garden.".into(), less: None };
    bench.show_grid(1.0, GridRequest { page: 0, sentences: Some(sentences) });
    bench.finish_jobs();

    let grid = bench.grid();
    assert_eq!(grid.failure, None);
    assert!(grid.rows.iter().any(|row| row.cells[0].reply.parts.content != row.cells[1].reply.parts.content));
}

#[test]
fn each_of_several_adapters_is_scored_alone_at_its_own_scale() {
    let mut bench = Bench::new(&[]);
    let entry = |scale| MixEntry { scale, ..MixEntry::new(case("adapters/llama-lora")) };
    bench.show_mix(Mix { adapters: [("a".into(), entry(0.5)), ("b".into(), entry(1.0))].into(), ..Mix::default() });
    bench.finish_jobs();
    let losses_alone = bench.sets().remove(0).losses_alone;

    bench.show_mixer(0.5);
    bench.finish_jobs();
    let set = bench.sets().remove(0);
    assert_eq!(losses_alone[0], ("a".into(), set.mix.values.value(Quantity::Loss).unwrap()));
    assert!(losses_alone[1].1 != losses_alone[0].1 && set.losses_alone.is_empty());
}

#[test]
fn a_request_to_the_server_does_not_interrupt_a_preview() {
    let mut undisturbed = Bench::new(&[]);
    undisturbed.show_mixer(1.0);
    let layers = undisturbed.count_layers();

    let mut bench = Bench::new(&[]);
    let options = serve::Options { host: serve::LOOPBACK.into(), port: 0, api_key: None };
    bench.shared.receive(Command::Serve(Some(options)));
    bench.finish_jobs();
    let url = bench.latest(|event| if let Event::Serving(url) = event { url } else { None });
    let address = url.trim_start_matches("http://").trim_end_matches("/v1");
    let mut client = TcpStream::connect(address).unwrap();

    // The request arrives in the middle of the preview's first pass.
    bench.show_mixer(1.0);
    let version = bench.shared.inbox_version();
    let mut computed = 0;
    let mut between_layers = || {
        computed += 1;
        if computed == 1 {
            let body = r#"{"model": "base", "prompt": "a", "max_tokens": 2}"#;
            let head = format!("POST /v1/completions HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n");
            write!(client, "{head}Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
            bench.shared.wait_for_device_work(version, Duration::from_secs(60));
        }
        false
    };
    while bench.device.work(Training::Absent, &mut between_layers) {}

    let mut response = String::new();
    client.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    assert_eq!(computed, layers);
    assert_eq!(bench.preview(), undisturbed.preview());
}

#[test]
fn a_run_trains_and_hears_a_stop_while_its_adapter_is_tuned() {
    let mut bench = Bench::new(&["max_steps=100000", "train_batch_size=1", "eval_batch_size=1"]);
    let trainer = bench.open_run();
    // The time that the run took to open would otherwise be owed to the tuning.
    bench.finish_jobs();
    // This goal needs replies from every mix, so the tuning far outlasts a step.
    bench.shared.receive(Command::Task(Task::Tune { layers: true, goal: Some("min length".parse().unwrap()) }));

    let (listener, events) = mpsc::channel();
    let shared = bench.shared.clone();
    let stopper = std::thread::spawn(move || {
        let has_stepped = events.iter().any(|event| matches!(event, TrainEvent::Step { .. }));
        shared.receive(Command::Stop);
        has_stepped
    });
    let outcome = RunSupervisor::run(&mut bench.device, trainer, None, Some(listener)).unwrap();
    assert!(outcome == Outcome::Stopped && stopper.join().unwrap());
    assert!(bench.device.jobs.is_running(Slot::Task));

    bench.finish_jobs();
    let notice = bench.last_notice();
    assert!(notice.severity == Severity::Result && notice.title.unwrap().starts_with("tuned in"), "{}", notice.text);
}

#[test]
fn an_export_has_the_weights_of_its_start_while_the_run_trains_on() {
    let mut bench = Bench::new(&["max_steps=3", "learning_rate=0.1", "warmup_ratio=0"]);
    let trainer = bench.open_run();
    let out = bench.folder.path().join("exported");
    let request = export::Request { format: Format::Peft, out: out.clone(), dtype: None, quant: None, force: false };
    bench.shared.receive(Command::Task(Task::Export(request)));

    assert_eq!(RunSupervisor::run(&mut bench.device, trainer, None, None).unwrap(), Outcome::Finished);
    bench.finish_jobs();

    // Before the first step, every B is 0.
    let largest_b = |folder: &Path| {
        let file = TensorFile::open(&folder.join(WEIGHTS)).unwrap();
        let mut largest = 0f32;
        for name in file.names().iter().filter(|name| name.contains("lora_B")) {
            largest = largest.max(file.read(name).unwrap().abs().unwrap().max_all().unwrap().to_scalar().unwrap());
        }
        largest
    };
    assert_eq!(largest_b(&out), 0.0);
    assert!(largest_b(&bench.folder.path().join("run/adapter")) > 0.0);
}

#[test]
fn moving_a_slider_by_hand_cancels_tuning_and_keeps_the_move() {
    let mut bench = Bench::new(&[]);
    bench.show_mixer(1.0);
    bench.shared.receive(Command::Task(Task::Tune { layers: false, goal: None }));
    while !bench.device.jobs.is_running(Slot::Task) {
        assert!(bench.device.work(Training::Absent, &mut || false));
    }

    bench.show_mixer(0.123);
    bench.finish_jobs();
    assert_eq!(bench.last_notice().text, "cancelled");
    assert_eq!(bench.shared.inbox().mixer_state.mix.settings(), ["a=0.123"]);
}

#[test]
fn cancelled_tuning_leaves_its_best_mix_and_a_limit_that_none_meets_leaves_the_first() {
    let mut bench = Bench::new(&[]);
    let settings = |bench: &Bench| bench.shared.inbox().mixer_state.mix.settings();
    bench.show_mixer(1.93);
    bench.shared.receive(Command::Task(Task::Tune { layers: false, goal: Some("loss <= 0".into()) }));
    bench.finish_jobs();
    assert!(bench.last_notice().text.contains("meets the limits"), "{}", bench.last_notice().text);
    assert_eq!(settings(&bench), ["a=1.93"]);

    bench.shared.receive(Command::Task(Task::Tune { layers: false, goal: None }));
    while settings(&bench) == ["a=1.93"] {
        assert!(bench.device.work(Training::Absent, &mut || false));
    }
    let best = settings(&bench);
    bench.shared.receive(Command::CancelTask);
    bench.finish_jobs();
    assert!(bench.last_notice().text.contains("best mix so far"), "{}", bench.last_notice().text);
    assert_eq!(settings(&bench), best);
}

#[test]
fn the_base_model_has_none_of_the_mixs_new_modules() {
    let folder = tempfile::tempdir().unwrap();
    let graph =
        "- through: {base: model.embed_tokens}\n- also: {mlp: {width: 64, inner: 8}}\n- through: {base: lm_head}";
    fs::write(folder.path().join("graph.yaml"), graph).unwrap();
    let experiment = experiment_in(folder.path(), &case("models/llama"));
    let experiment = experiment.with("lora.target_modules", "[lm_head]").unwrap();
    let run = train(&experiment, None).unwrap();

    let untrained = Bench::of(&experiment).figures_of(None);
    let trained = Bench::of(&experiment).figures_of(Some(&run));
    assert_eq!(trained.base, untrained.mix);
    assert_ne!(trained.mix, untrained.mix);
}

#[test]
fn a_run_is_shown_on_its_own_model_while_the_config_names_the_next_runs() {
    let folder = tempfile::tempdir().unwrap();
    let first = experiment_in(folder.path(), &case("models/llama"));
    let run = train(&first, None).unwrap();
    let expected = Bench::of(&first).figures_of(Some(&run));

    let next_model = case("models/qwen2");
    let mut bench = Bench::of(&experiment_in(folder.path(), &next_model));
    let of_next_model = bench.figures_of(None);
    assert_eq!(bench.figures_of(Some(&run)), expected);
    assert_eq!(bench.device.accepted().unwrap().setup.model.name(), Some(next_model.as_str()));
    assert_eq!(bench.figures_of(None), of_next_model);
}

#[test]
fn results_refuse_a_run_of_another_model_than_the_mixers() {
    let folder = tempfile::tempdir().unwrap();
    let run = train(&experiment_in(folder.path(), &case("models/llama")), None).unwrap();
    let mut bench = Bench::of(&experiment_in(folder.path(), &case("models/mistral")));

    let mix = Mix { adapters: [("a".to_owned(), MixEntry::new(run.to_string_lossy()))].into(), ..Mix::default() };
    let mut request = ResultsRequest::default();
    request.comparison.models.baseline = Scored::Other("a".into(), mix.into());
    bench.shared.receive(Command::Results(request.into()));
    bench.shared.receive(Command::MixerState(MixerState { focus: Focus::Results, ..MixerState::default() }.into()));
    bench.finish_jobs();

    let failure = bench.shared.results().heading.failure.clone().unwrap();
    assert!(failure.contains("models/llama, which is not loaded"), "{failure}");
}
