//! Builds the entries of the command palette from the table of key bindings.

use crate::tui::{
    action::{Action, View},
    bindings::{BINDINGS, Binding, Scope},
    dialog::{DialogAction, PickerItem},
};

/// An entry for each binding that has a single action, other than navigation, and an entry for each view.
pub(super) fn palette_items() -> Vec<PickerItem> {
    let mut bindings: Vec<_> = BINDINGS.iter().filter(|binding| is_in_palette(binding)).collect();
    // The bindings that apply everywhere come first, since `false` sorts before `true`.
    bindings.sort_by_key(|binding| binding.scope != Scope::Everywhere);

    let mut items: Vec<_> = bindings.into_iter().map(binding_item).collect();
    for (index, view) in View::ALL.into_iter().enumerate() {
        let key = index + 1;
        items.push(PickerItem {
            label: format!("go to {}", view.name()),
            detail: key.to_string(),
            action: DialogAction::Run(None, Action::ShowView(view)),
        });
    }
    items
}

fn is_in_palette(binding: &Binding) -> bool {
    let has_single_action = binding.keys.iter().all(|(_, action)| *action == binding.action());
    has_single_action && binding.scope != Scope::Navigation && binding.action() != Action::Palette
}

/// The entry for a binding. It switches to the binding's view first, if it has one.
fn binding_item(binding: &Binding) -> PickerItem {
    let view = match binding.scope {
        Scope::Only(view) => Some(view),
        Scope::Sliders => Some(View::Mixer),
        Scope::Everywhere | Scope::Navigation => None,
    };
    let detail = match view {
        Some(view) => format!("{} in {}", binding.label(), view.name()),
        None => binding.label(),
    };
    PickerItem::new(binding.help, detail, DialogAction::Run(view, binding.action()))
}
