//! Numbering the bytes of overlapping regions, so that each region is a few ranges of numbers.
//!
//! Bytes that no region tells apart share a number. Memory is read as an image of one pitch, and
//! rows in which no region starts or ends are folded into one, so a million rows cost no more than two.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Budget, Verdict};
use crate::Region;

/// A range of cells that belongs to the region with this index.
pub(super) type Piece = (usize, Range<usize>);

struct Rectangle {
    region: usize,
    rows: Range<u64>,
    columns: Range<u64>,
}

/// Leaves the regions' pieces in `pieces`, in the regions' order, and gives the number of cells.
pub(super) fn number(
    regions: &[Region],
    pieces: &mut Vec<Piece>,
    budget: &mut Budget,
) -> Verdict<usize> {
    pieces.clear();
    if regions.iter().all(|region| *region == regions[0]) {
        pieces.extend((0..regions.len()).map(|region| (region, 0..1)));
        return Ok(1);
    }
    let mut rows_by_pitch = BTreeMap::new();
    for region in regions
        .iter()
        .filter(|region| region.row() < region.pitch())
    {
        *rows_by_pitch.entry(region.pitch()).or_insert(0u128) += u128::from(region.rows());
    }
    let Some((pitch, _)) = rows_by_pitch.into_iter().max_by_key(|&(_, rows)| rows) else {
        let spans = regions.iter().map(|region| [region.start(), region.end()]);
        return Ok(rank(&spans.enumerate().collect::<Vec<_>>(), pieces));
    };

    let rectangles = rectangles(regions, pitch, budget)?;
    let mut cuts: Vec<u64> = rectangles
        .iter()
        .flat_map(|it| [it.rows.start, it.rows.end])
        .collect();
    cuts.sort_unstable();
    cuts.dedup();
    let mut spans = Vec::with_capacity(rectangles.len());
    for Rectangle {
        region,
        rows,
        columns,
    } in rectangles
    {
        let [top, bottom] =
            [rows.start, rows.end].map(|row| cuts.partition_point(|&cut| cut < row));
        let at = |band: usize, column: u64| band as u128 * u128::from(pitch) + u128::from(column);
        if columns == (0..pitch) {
            spans.push((region, [at(top, 0), at(bottom, 0)]));
        } else {
            budget.spend((bottom - top) as u64)?;
            spans.extend(
                (top..bottom)
                    .map(|band| (region, [at(band, columns.start), at(band, columns.end)])),
            );
        }
    }
    Ok(rank(&spans, pieces))
}

fn rectangles(regions: &[Region], pitch: u64, budget: &mut Budget) -> Verdict<Vec<Rectangle>> {
    let origin = regions.iter().map(Region::start).min().unwrap_or(0);
    let mut all = Vec::with_capacity(regions.len());
    for (region, it) in regions.iter().enumerate() {
        // Each line of bytes stands for itself and, where the pitches agree, for the rows below it.
        let (lines, mut length, repeats) = match it.pitch() {
            _ if it.row() == it.pitch() => (1, it.bytes(), 1),
            own if own == pitch => (1, it.row(), it.rows()),
            _ => (it.rows(), it.row(), 1),
        };
        budget.spend(lines)?;
        for line in 0..lines {
            let mut offset = it.start() - origin + line * it.pitch();
            let whole = length;
            while length > 0 {
                let (row, column) = (offset / pitch, offset % pitch);
                let width = length.min(pitch - column);
                let height = if width == pitch { length / pitch } else { 1 };
                let rows = row..row + height * repeats;
                all.push(Rectangle {
                    region,
                    rows,
                    columns: column..column + width,
                });
                (offset, length) = (offset + width * height, length - width * height);
            }
            length = whole;
        }
    }
    Ok(all)
}

fn rank<T: Copy + Ord>(spans: &[(usize, [T; 2])], pieces: &mut Vec<Piece>) -> usize {
    let mut ends: Vec<(T, usize)> = spans.iter().flat_map(|(_, ends)| *ends).zip(0..).collect();
    ends.sort_unstable_by_key(|&(end, _)| end);
    pieces.extend(spans.iter().map(|&(region, _)| (region, 0..0)));
    let mut cells = 0;
    for same in ends.chunk_by(|a, b| a.0 == b.0) {
        for &(_, at) in same {
            let range = &mut pieces[at / 2].1;
            *(if at % 2 == 0 {
                &mut range.start
            } else {
                &mut range.end
            }) = cells;
        }
        cells += 1;
    }
    cells
}
