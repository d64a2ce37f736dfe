//! The kinds of node that code tells apart, and their identifiers in [`Node::kind`](super::Node::kind).
//!
//! That field is a string because it is public, it is printed as JSON, and a library user's module may have any kind.
//! The identifiers are written and parsed only here, so other code matches on [`NodeKind`] and never on the text.

/// A kind of node that is printed or drawn in its own way. Every other kind of module has no variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeKind {
    /// A graph, whose children are its steps.
    Flow,
    /// A plain step. In a tree, its module's node takes its place.
    Through,
    /// A residual connection: x + m(x).
    Also,
    Fork,
    Split,
    Loop,
    Switch,
    Gate,
    Map,
    /// The module [`Linear`](crate::nn::Linear).
    Linear,
}

impl NodeKind {
    const ALL: [Self; 10] = [
        Self::Flow,
        Self::Through,
        Self::Also,
        Self::Fork,
        Self::Split,
        Self::Loop,
        Self::Switch,
        Self::Gate,
        Self::Map,
        Self::Linear,
    ];

    /// The text that stands for this kind in a node and in its JSON. Scripts read it, so it must not change.
    pub fn identifier(self) -> &'static str {
        match self {
            Self::Flow => "flow",
            Self::Through => "through",
            Self::Also => "also",
            Self::Fork => "fork",
            Self::Split => "split",
            Self::Loop => "loop",
            Self::Switch => "switch",
            Self::Gate => "gate",
            Self::Map => "map",
            Self::Linear => "Linear",
        }
    }

    /// The kind with this identifier, or `None` for any other kind of module.
    pub fn parse(identifier: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.identifier() == identifier)
    }
}
