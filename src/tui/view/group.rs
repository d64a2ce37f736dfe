//! Draws the Train view's newest group of sampled replies, the best first, each with its rewards.

use ratatui::layout::Rect;
use unicode_width::UnicodeWidthStr;

use crate::{
    engine::protocol::{GroupView, ReplyView},
    text::clip,
    tui::{
        theme::Role,
        widget::{Painter, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, group: &GroupView) {
    let mut replies: Vec<_> = group.replies.iter().collect();
    replies.sort_by(|a, b| b.total.total_cmp(&a.total));
    let room = usize::from(area.height.saturating_sub(4));
    let note = match replies.len() {
        count if count > room => format!("the best and worst of {count}, at step {}", group.step),
        _ => format!("at step {}", group.step),
    };
    if replies.len() > room {
        replies.drain(room.div_ceil(2)..replies.len() - room / 2);
    }
    let inside = painter.pane(area, "Sampled replies", vec![painter.span(Role::Quiet, note)]);
    let reference = (!group.reference.is_empty())
        .then(|| painter.span(Role::Quiet, format_args!("  (reference: {})", group.reference)));
    painter.line(inside, [painter.span(Role::Text, &group.input)].into_iter().chain(reference));
    let names: Vec<_> = group.reward_names.iter().map(|name| clip(name, 12)).collect();
    let widths: Vec<_> = names.iter().map(|name| name.width().max(6)).collect();
    let heading = names.iter().zip(&widths).map(|(name, width)| format!("{name:>width$} ")).collect::<String>();
    let heading = vec![painter.span(Role::Quiet, format_args!("reward {heading} reply"))];
    let mean = group.replies.iter().map(|reply| reply.total).sum::<f64>() / group.replies.len() as f64;
    let line = |ReplyView { text, rewards, total }: &ReplyView| {
        let parts =
            rewards.iter().zip(&widths).map(|(reward, width)| format!("{reward:>width$.2} ")).collect::<String>();
        let role = if *total > mean + 1e-9 { Role::Good } else { Role::Text };
        vec![
            painter.span(role, format_args!("{total:>6.2} ")),
            painter.span(Role::Quiet, parts + " "),
            painter.span(Role::Text, text),
        ]
    };
    let lines: Vec<_> = [heading].into_iter().chain(replies.into_iter().map(line)).collect();
    painter.lines(below(inside, 1), lines);
}
