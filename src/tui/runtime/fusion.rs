//! Writes the experiment that fuses the Mixer's adapters, and offers to train it.

use crate::{
    config::{Experiment, Mix, first_free_name},
    engine::protocol::{Command, Launch},
    files::is_taken,
    report::Silent,
    session::{FusionPlace, write_fusion},
    text::{display_path, list, shell_word},
    tui::dialog::{Choice, Dialog, DialogAction},
};

/// Writes it to a new folder beside the open experiment's files, and says how that has gone. It reads all the adapters'
/// data, so it may take a while.
pub fn write(open: &Experiment, mix: &Mix) -> Dialog {
    let name = first_free_name("fused", |name| is_taken(&open.root.join(name)));
    let folder = open.root.join(name);
    let place = FusionPlace { folder: &folder, project: &open.root, output_dir: Some(&open.train.output_dir) };
    let fusion = match write_fusion(mix, &place, &Silent) {
        Ok(fusion) => fusion,
        Err(error) => return Dialog::error("These adapters cannot be fused", error, Vec::new()),
    };

    let text = format!(
        "Wrote {}.\n\nIt trains one adapter to do the tasks of {}, at their present scales. That adapter joins the mix and \
         turns them off.\n\nThe files stay if you cancel. To train it later: loradeck {}",
        display_path(&fusion.train_file),
        list(mix.active().map(|(name, _)| name)),
        shell_word(&display_path(&folder))
    );
    let train = DialogAction::Send(Command::Launch(Launch::TrainFile(fusion.train_file)));
    Dialog::message("Train the fused adapter?", text, vec![Choice::new('y', "train it now", train)])
}
