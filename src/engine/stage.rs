//! What the bench does for the desk: it loads the mix, and gives previews, exports and searches.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use super::{
    board::Board,
    preview::{Previews, Scene},
    protocol::{Event, Focus, MixerState, Preview, Severity, Task},
    scout::Setup,
    views::AdapterView,
};
use crate::{
    error::{Error, ErrorKind, Result, input_error},
    export::export,
    files::Transfer,
    infer::{Deck, Search},
    text::plural,
};

/// The rows that the Mixer's search uses, for each of searching and reporting, and its groups of layers.
const TUNING_ROWS: usize = 16;
const TUNING_GROUPS: usize = 3;

/// A setup with its adapters, and what has been computed for them.
pub(super) struct Stage {
    pub setup: Setup,
    pub deck: Deck,
    pub previews: Previews,
    /// The deck must be loaded again even if the mix is the same.
    pub stale: bool,
    /// The weights could not be loaded, and are not tried again until the config changes or a run is asked for.
    pub failed: bool,
}

impl Stage {
    /// Loads the desk's mix. One that cannot be loaded is refused, and the desk goes back to what was there.
    pub fn follow(&mut self, mixer_state: &MixerState, board: &Board) -> bool {
        if !self.stale && self.deck.mix == mixer_state.mix {
            return true;
        }
        let registry = self.deck.scales.registry().clone();
        let modules = self.deck.modules.clone();
        let applied = self.deck.apply(&mixer_state.mix, &mut board.progress(Event::Loading));
        if self.deck.modules != modules {
            self.previews.forget_base();
        }
        board.post(Event::Loading(None));
        match &applied {
            Ok(warnings) => warnings.iter().for_each(|warning| board.notice(Severity::Info, warning)),
            Err(error) => {
                // Of a mix that was never loaded, all but the adapter at fault is worth another try.
                let blamed = error
                    .key()
                    .and_then(|key| key.strip_prefix("adapters."))
                    .filter(|_| self.stale || self.deck.mix.adapters.is_empty());
                let mut mix = if blamed.is_some() { mixer_state.mix.clone() } else { self.deck.mix.clone() };
                if let Some(name) = blamed {
                    mix.adapters.shift_remove(name);
                }
                board.notice(Severity::Error, error);
                board.edit_mixer_state(|mixer_state| mixer_state.mix = mix);
                self.stale &= blamed.is_some();
                return false;
            }
        }
        if std::mem::take(&mut self.stale) || !Arc::ptr_eq(&registry, self.deck.scales.registry()) {
            board.post(Event::Adapters(AdapterView::all(&self.deck)));
        }
        board.post(Event::Reports(self.deck.reports.clone()));
        true
    }

    pub fn evidence(&mut self, board: &Board, epoch: u64, mixer_state: &MixerState, idle: bool) {
        let scene = Scene { board, epoch, setup: &self.setup, deck: &self.deck, mixer_state };
        let previews = &mut self.previews;
        let done = match mixer_state.focus {
            _ if board.viewers.load(SeqCst) == 0 => Ok(()),
            Focus::Mixer => previews.preview(&scene).and_then(|()| if idle { previews.curve(&scene) } else { Ok(()) }),
            Focus::Targets => previews.sizes(&scene),
            Focus::Elsewhere => Ok(()),
        };
        // Whatever goes wrong here, memory included, costs only the preview.
        if let Some(error) = done.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
            *previews = Previews::default();
            let stamp = mixer_state.stamp();
            let probes = self.setup.probes.len();
            board.post(Event::Preview(Preview {
                stamp,
                probes,
                failure: Some(error.to_string()),
                ..Preview::default()
            }));
        }
    }

    pub fn work(&mut self, task: Task, board: &Board) {
        let mut post = board.progress(Event::Working);
        let progress = &mut |transfer| if board.inbox().cancel_task { Err(Error::cancelled()) } else { post(transfer) };
        let done = match task {
            Task::Export(request) => {
                export(&self.deck, &self.setup.encoder, &request, progress).map(|exported| exported.to_string())
            }
            Task::Tune { layers } => self.tune(layers, board, progress),
        };
        board.post(Event::Working(None));
        match done {
            Ok(result) => board.notice(Severity::Result, result),
            Err(error) if error.kind() == ErrorKind::Cancelled => board.notice(Severity::Info, "cancelled"),
            Err(error) => board.notice(Severity::Error, error),
        }
    }

    fn tune(&self, layers: bool, board: &Board, progress: crate::files::Progress) -> Result<String> {
        let job = self.setup.job.as_ref().ok_or_else(|| {
            input_error!("tuning needs rows: open the workbench on a config, or use `loradeck tune --data`")
        })?;
        let data = job.corpus.val.as_ref().unwrap_or(&job.corpus.train);
        let batch_size = job.experiment.train.eval_batch_size.get();
        let search = Search {
            layer_groups: layers.then_some(TUNING_GROUPS),
            ..Search::new(data, None, TUNING_ROWS, batch_size)?
        };
        let mut shown = self.deck.mix.clone();
        let tuned = search.run(&self.deck, &mut |best, trials| {
            progress(Transfer {
                what: format!("tuning, {}", plural(trials, "trial")),
                done: 0,
                total: 0,
                in_bytes: false,
            })?;
            if *best != shown {
                shown = best.clone();
                board.edit_mixer_state(|mixer_state| mixer_state.mix = best.clone());
            }
            Ok(())
        })?;
        board.edit_mixer_state(|mixer_state| mixer_state.mix = tuned.mix.clone());
        Ok(format!("{tuned}\nThe rows are among the {}.\n`u` undoes it, and `w` saves it.", data.describe()))
    }
}
