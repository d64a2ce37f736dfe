//! Builds the entries of the command palette from the table of key bindings.

use crate::tui::{
    action::{Action, View},
    bindings::{BINDINGS, Binding, Scope},
    dialog::{DialogAction, PickerItem},
};

/// An entry for each binding that has a single action, other than navigation, and an entry for each view.
pub(super) fn palette_items() -> Vec<PickerItem> {
    let views = View::ALL.iter().zip(1..).map(|(&view, key)| PickerItem {
        label: format!("go to {}", view.name()),
        detail: key.to_string(),
        action: DialogAction::Run(None, Action::ShowView(view)),
    });
    let named = BINDINGS.iter().filter(|binding| {
        binding.scope != Scope::Navigation && binding.keys.iter().all(|(_, action)| *action == binding.action())
    });
    let mut named: Vec<_> = named.filter(|binding| binding.action() != Action::Palette).collect();
    named.sort_by_key(|binding| binding.scope != Scope::Everywhere);
    let item = |binding: &Binding| {
        let view = match binding.scope {
            Scope::Only(view) => Some(view),
            Scope::Sliders => Some(View::Mixer),
            _ => None,
        };
        let detail = view.map_or(binding.label(), |view| format!("{} in {}", binding.label(), view.name()));
        PickerItem { label: binding.help.into(), detail, action: DialogAction::Run(view, binding.action()) }
    };
    named.into_iter().map(item).chain(views).collect()
}
