//! Saves, lists and reads the experiment's named mixes for the Mixer and the Results view.

use crate::{
    config::{Experiment, Mix, MixName},
    engine::protocol::Scored,
    eval::Side,
    runs::with_winners,
    session::{StoredMix, stored_mixes},
    text::clip,
    tui::{
        dialog::{Dialog, DialogAction, PickerItem},
        message::Message,
        state::MAX_MODEL_NAME_CHARS,
    },
};

/// Saves a mix under a name.
pub fn save(experiment: &Experiment, name: MixName, mix: &Mix) -> Message {
    match experiment.named_mixes().save(&name, mix) {
        Ok(backup) => Message::NamedMixSaved(name, backup),
        Err(error) => Message::ShowDialog(Dialog::error("The mix was not saved", error, Vec::new())),
    }
}

/// Reads a mix, for one side of the Results view or else for the Mixer.
pub fn read(experiment: &Experiment, name: &MixName, side: Option<Side>) -> Message {
    let mix = match experiment.named_mixes().read(name).and_then(with_winners) {
        Ok(mix) => mix,
        Err(error) => return Message::ShowDialog(Dialog::error("The mix was not loaded", error, Vec::new())),
    };

    let Some(side) = side else { return Message::NamedMixLoaded(mix.into()) };
    let label = clip(name.as_str(), MAX_MODEL_NAME_CHARS).into_owned();
    Message::MixChosen(side, Scored::Other(label, mix.into()))
}

/// The dialog in which to choose a mix for the Mixer.
pub fn picker(experiment: &Experiment) -> Dialog {
    let items = items(experiment, None);
    if items.is_empty() {
        return Dialog::message(
            "No mix has a name yet",
            "Close this, and press `M` to save the mix under one.",
            Vec::new(),
        );
    }
    Dialog::picker("Bring back a mix", items, None)
}

/// An item for each mix, which chooses it for one side of the Results view or else for the Mixer.
pub fn items(experiment: &Experiment, side: Option<Side>) -> Vec<PickerItem> {
    let mut items = Vec::new();
    for StoredMix { name, mix } in stored_mixes(experiment) {
        let detail = match mix {
            Ok(mix) => mix.settings().join(" "),
            Err(_) => "cannot be read".into(),
        };
        let action = match side {
            Some(side) => DialogAction::ScoreNamedMix(side, name.clone()),
            None => DialogAction::LoadNamedMix(name.clone()),
        };
        items.push(PickerItem::new(name.as_str(), detail, action));
    }
    items
}
