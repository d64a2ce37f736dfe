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
        let total = tokens.iter().map(|&count| f64::from(count)).sum::<f64>().max(1.0);
        let shares = || tokens.iter().filter(|&&count| count > 0).map(|&count| f64::from(count) / total);
        let experts = tokens.len().max(1) as f64;
        let entropy = -shares().map(|share| share * share.ln()).sum::<f64>();
        Self { evenness: entropy.exp() / experts, busiest: shares().fold(0.0, f64::max) * experts }
    }
}

/// Draws a pane of two lines. `loads` holds each expert's tokens, for each layer, and nothing is drawn if it is empty.
pub fn draw(painter: &mut Painter, area: Rect, loads: &[Vec<u32>]) {
    if loads.is_empty() {
        return;
    }
    let layers: Vec<_> = loads.iter().map(|tokens| Balance::of(tokens)).collect();
    let mean = |layers: &[Balance]| layers.iter().map(|layer| layer.evenness).sum::<f64>() / layers.len() as f64;
    let note = painter.span(Role::Text, format_args!("{:.0}% even", 100.0 * mean(&layers)));
    let inside = painter.pane(area, "Use of experts", vec![note]);

    let label = "evenness by layer ";
    let cells = usize::from(inside.width).saturating_sub(label.len()).max(1);
    let bars: String = layers.chunks(layers.len().div_ceil(cells)).map(|group| block_glyph(mean(group))).collect();
    painter.line(row(inside, 0), [painter.span(Role::Quiet, label), painter.span(Role::First, bars)]);

    let busiest = layers.iter().map(|layer| layer.busiest).fold(0.0, f64::max);
    let counts = || loads.iter().flatten();
    let (unused, all) = (counts().filter(|&&count| count == 0).count(), counts().count());
    painter.text(row(inside, 1), Role::Text, format!("busiest {busiest:.1}× the mean  ·  {unused} of {all} unused"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evenness_is_the_share_of_experts_that_carry_the_tokens() {
        for (tokens, evenness, busiest) in
            [([5, 5, 5, 5], 1.0, 1.0), ([8, 8, 0, 0], 0.5, 2.0), ([0, 9, 0, 0], 0.25, 4.0)]
        {
            let found = Balance::of(&tokens);
            assert!((found.evenness - evenness).abs() < 1e-12 && found.busiest == busiest, "{tokens:?}: {found:?}");
        }
    }
}
