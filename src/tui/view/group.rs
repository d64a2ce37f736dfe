//! Draws the Train view's newest group of sampled replies, the best first, each with its rewards.

use ratatui::layout::Rect;
use unicode_width::UnicodeWidthStr;

use super::reply::{ReplyStyle, answer_spans, reply_spans};
use crate::{
    engine::protocol::{GroupView, ReplyView},
    text::clip,
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, Spans, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State, group: &GroupView) {
    let mut replies: Vec<_> = group.replies.iter().collect();
    replies.sort_by(|a, b| b.total.total_cmp(&a.total));
    let count = replies.len();
    // The border takes two lines, the prompt one and the headings one.
    let room = usize::from(area.height.saturating_sub(4));

    let mut note = format!("at step {}", group.step);
    if count > room {
        let best_kept = room.div_ceil(2);
        let worst_kept = room / 2;
        replies.drain(best_kept..count - worst_kept);
        note = format!("the best and worst of {count}, {note}");
    }
    let cut_count = group.replies.iter().filter(|reply| reply.generated.is_cut).count();
    if cut_count > 0 {
        note = format!("{cut_count} cut at max_completion_length, {note}");
    }
    let inside = painter.pane(area, "Sampled replies", vec![painter.span(Role::Quiet, note)]);

    let mut prompt = vec![painter.span(Role::Text, &group.input)];
    let reference = answer_spans(painter, &group.reference, ReplyStyle::new(state, Role::Quiet));
    if !reference.is_empty() {
        prompt.push(painter.span(Role::Quiet, "  (reference: "));
        prompt.extend(reference);
        prompt.push(painter.span(Role::Quiet, ')'));
    }
    painter.line(inside, prompt);

    let mut headings = String::new();
    let mut widths = Vec::new();
    for name in &group.reward_names {
        let name = clip(name, 12);
        let width = name.width().max(6);
        headings += &format!("{name:>width$} ");
        widths.push(width);
    }
    let mut lines = vec![vec![painter.span(Role::Quiet, format_args!("reward {headings} reply"))]];

    let sum: f64 = group.replies.iter().map(|reply| reply.total).sum();
    let mean = sum / count as f64;
    for reply in replies {
        let mut line = reward_cells(painter, reply, &widths, mean);
        line.extend(reply_spans(painter, &reply.generated.parts, ReplyStyle::new(state, Role::Text)));
        lines.push(line);
    }
    painter.lines(below(inside, 1), lines);
}

/// A reply's total reward, which is highlighted if it is above the group's `mean`, and each of its rewards.
fn reward_cells(painter: &Painter, reply: &ReplyView, widths: &[usize], mean: f64) -> Spans {
    // The margin keeps rounding from putting a reply above the mean of a group whose rewards are all the same.
    let is_above_mean = reply.total > mean + 1e-9;
    let total_role = if is_above_mean { Role::Good } else { Role::Text };
    let mut rewards = String::new();
    for (reward, width) in reply.rewards.iter().zip(widths) {
        rewards += &format!("{reward:>width$.2} ");
    }
    vec![painter.span(total_role, format_args!("{:>6.2} ", reply.total)), painter.span(Role::Quiet, rewards + " ")]
}
