//! Draws how evenly the last step's tokens were spread over the experts, for a model that has them.

use ratatui::layout::Rect;

use crate::tui::{
    theme::Role,
    widget::{Painter, block_glyph, row},
};

/// How one layer spread its tokens over its experts.
#[derive(Debug, PartialEq)]
struct Balance {
    /// The exponential of the distribution's entropy, over the number of experts. It is 1 when all get as many
    /// tokens, and 1/4 when a quarter of them share all the tokens.
    evenness: f64,
    /// The busiest expert's tokens, over the mean.
    busiest: f64,
}

impl Balance {
    fn of(tokens: &[u32]) -> Self {
        let total: f64 = tokens.iter().map(|&count| f64::from(count)).sum();
        let experts = tokens.len().max(1) as f64;

        let mut entropy = 0.0_f64;
        let mut largest_share = 0.0_f64;
        for &count in tokens {
            if count > 0 {
                let share = f64::from(count) / total;
                entropy -= share * share.ln();
                largest_share = largest_share.max(share);
            }
        }
        Self { evenness: entropy.exp() / experts, busiest: largest_share * experts }
    }
}

fn mean_evenness(layers: &[Balance]) -> f64 {
    let sum: f64 = layers.iter().map(|layer| layer.evenness).sum();
    sum / layers.len() as f64
}

/// Draws a pane of two lines. `loads` holds each expert's tokens, for each layer, and nothing is drawn if it is empty.
pub fn draw(painter: &mut Painter, area: Rect, loads: &[Vec<u32>]) {
    if loads.is_empty() {
        return;
    }
    let layers: Vec<_> = loads.iter().map(|tokens| Balance::of(tokens)).collect();
    let note = painter.span(Role::Text, format_args!("{:.0}% even", 100.0 * mean_evenness(&layers)));
    let inside = painter.pane(area, "Use of experts", vec![note]);

    let label = "evenness by layer ";
    let cells = usize::from(inside.width).saturating_sub(label.len()).max(1);
    let layers_per_cell = layers.len().div_ceil(cells);
    let bars: String = layers.chunks(layers_per_cell).map(|group| block_glyph(mean_evenness(group))).collect();
    painter.line(row(inside, 0), [painter.span(Role::Quiet, label), painter.span(Role::First, bars)]);

    let busiest = layers.iter().map(|layer| layer.busiest).fold(0.0, f64::max);
    let unused = loads.iter().flatten().filter(|&&count| count == 0).count();
    let expert_count: usize = loads.iter().map(Vec::len).sum();
    let summary = format!("busiest {busiest:.1}× the mean  ·  {unused} of {expert_count} unused");
    painter.text(row(inside, 1), Role::Text, summary);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_balance(tokens: &[u32], expected: Balance) {
        let found = Balance::of(tokens);
        assert!((found.evenness - expected.evenness).abs() < 1e-12, "{tokens:?}: {found:?}");
        assert_eq!(found.busiest, expected.busiest, "{tokens:?}");
    }

    #[test]
    fn evenness_is_the_share_of_experts_that_carry_the_tokens() {
        assert_balance(&[5, 5, 5, 5], Balance { evenness: 1.0, busiest: 1.0 });
        assert_balance(&[8, 8, 0, 0], Balance { evenness: 0.5, busiest: 2.0 });
        assert_balance(&[0, 9, 0, 0], Balance { evenness: 0.25, busiest: 4.0 });
    }
}
