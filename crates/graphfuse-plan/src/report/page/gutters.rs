//! The edges, drawn in lanes beside the rows as a version history is.
//!
//! A row keeps a lane until the last row that waits for it, so no text is ever crossed by a line.

use std::fmt::Write;

use super::fold::Row;

/// Edges that find no lane are given in words instead.
const MAX_LANES: usize = 10;
const LANE_WIDTH: usize = 14;
/// Half the height of a row's first line in the style sheet.
const MIDDLE: usize = 14;

/// What is drawn beside one row.
pub(super) struct Gutter {
    /// SVG lines. They reach the bottom of the row however far it is unfolded.
    pub lines: String,
    /// The centre of the row's own dot.
    pub dot: (usize, usize),
    /// The rows that it waits for with no line to show it.
    pub undrawn: Vec<usize>,
}

/// The gutter of each of the first `shown` rows, and the width of them all in pixels.
pub(super) fn gutters(rows: &[Row], shown: usize) -> (Vec<Gutter>, usize) {
    let mut last_waiter = vec![0; rows.len()];
    for (index, row) in rows.iter().enumerate() {
        for &earlier in &row.after {
            last_waiter[earlier] = index;
        }
    }
    let x = |lane: usize| LANE_WIDTH * lane + LANE_WIDTH / 2 + 2;
    let mut lanes = [None::<usize>; MAX_LANES];
    let mut widest = 0;
    let gutter = |(index, row): (usize, &Row)| {
        let entering = lanes;
        for lane in &mut lanes {
            lane.take_if(|&mut holder| last_waiter[holder] == index);
        }
        let own = (0..MAX_LANES).find(|&lane| lanes[lane].is_none());
        let dot = x(own.unwrap_or(MAX_LANES));
        widest = widest.max(dot);

        let mut lines = String::new();
        let down = |x, top| format!(r#"<line x1="{x}" x2="{x}" y1="{top}" y2="100%"/>"#);
        for (lane, holder) in entering.iter().enumerate() {
            if lanes[lane].is_some() {
                lines += &down(x(lane), 0);
            }
            if holder.is_some_and(|holder| row.after.binary_search(&holder).is_ok()) {
                let x = x(lane);
                let _ = write!(lines, r#"<path d="M{x} 0Q{x} {MIDDLE} {dot} {MIDDLE}"/>"#);
            }
        }
        if let Some(own) = own.filter(|_| last_waiter[index] > index) {
            lanes[own] = Some(index);
            lines += &down(dot, MIDDLE);
        }
        let undrawn = row.after.iter().copied();
        Gutter {
            lines,
            dot: (dot, MIDDLE),
            undrawn: undrawn
                .filter(|&row| !entering.contains(&Some(row)))
                .collect(),
        }
    };
    let gutters = rows.iter().enumerate().take(shown).map(gutter).collect();
    (gutters, widest + LANE_WIDTH)
}
