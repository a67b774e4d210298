//! What is known of some of a graph's nodes, beyond what the driver tells.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::describe::printable;
use crate::graph::Accesses;
use crate::{Op, Region};

/// One call that put nodes into a graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operator {
    /// What its framework calls it.
    pub name: Arc<str>,
    /// Where the program made the call, such as `at model.py:12`. It may be empty.
    pub line: Arc<str>,
    /// Indices of the graph's own nodes. No other operator has them.
    pub nodes: Vec<u32>,
    /// Upper bounds on what its kernels touch, or why there are none.
    pub accesses: Result<Accesses, Arc<str>>,
    /// All that it does, if that is one fill or copy.
    pub exact: Option<Op>,
    /// The rows of those accesses that have gaps, so that neighbouring columns are not taken for a race.
    #[serde(default)]
    pub gapped: Vec<Region>,
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(printable(&format!("{} {}", self.name, self.line), 300).trim_end())
    }
}

/// An array's elements.
#[derive(Clone, Debug)]
pub struct Strided {
    /// The first one's address.
    pub start: u64,
    /// The elements between neighbours along each axis.
    pub strides: Vec<u64>,
}

impl Strided {
    /// Setting every element to `value`, if rows express that.
    pub fn fill(&self, shape: &[u64], element_size: u8, value: u64) -> Option<Op> {
        let [dst] = rows([self], shape, element_size)?;
        Op::fill(dst, value, element_size)
    }

    /// Rows that hold every element, along the outermost axes that are evenly spaced.
    pub fn hull(&self, shape: &[u64], element_size: u8) -> Option<Region> {
        let mut axes = Vec::from_iter(
            self.strides
                .iter()
                .zip(shape)
                .filter(|&(&stride, &length)| stride > 0 && length > 1),
        );
        axes.sort_unstable();
        let (&(mut pitch), &(mut rows)) = axes.pop()?;
        while let Some((&stride, &length)) =
            axes.pop_if(|&mut (&stride, &length)| stride.checked_mul(length) == Some(pitch))
        {
            (pitch, rows) = (stride, rows.checked_mul(length)?);
        }
        let row = axes.iter().try_fold(1u64, |row, &(&stride, &length)| {
            row.checked_add(stride.checked_mul(length - 1)?)
        })?;
        let size = u64::from(element_size);
        Region::new(
            self.start,
            row.checked_mul(size)?,
            rows,
            pitch.checked_mul(size)?,
        )
    }

    /// Copying `src` here, if rows express that and the two share no byte.
    pub fn copy(&self, src: &Self, shape: &[u64], element_size: u8) -> Option<Op> {
        let [dst, src] = rows([self, src], shape, element_size)?;
        Op::copy(dst, src).filter(|_| !dst.overlaps(&src))
    }
}

fn rows<const N: usize>(
    sides: [&Strided; N],
    shape: &[u64],
    element_size: u8,
) -> Option<[Region; N]> {
    if sides.iter().any(|it| it.strides.len() != shape.len()) {
        return None;
    }
    let size = u64::from(element_size);
    let mut axes = Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] != 1));
    axes.sort_by_key(|&axis| sides[0].strides[axis]);
    // Each is a length and the sides' strides. The first is the row.
    let mut joined = vec![(1u64, [1u64; N])];
    for axis in axes {
        let (strides, (length, inner)) = (sides.map(|it| it.strides[axis]), joined.last_mut()?);
        match inner.map(|stride| stride.checked_mul(*length)) == strides.map(Some) {
            true => *length = length.checked_mul(shape[axis])?,
            false => joined.push((shape[axis], strides)),
        }
    }
    let (row, rows, pitches) = match joined[..] {
        [(row, _)] => (row, 1, [row; N]),
        [(row, _), (rows, pitches)] => (row, rows, pitches),
        _ => return None,
    };
    let region = |(side, pitch): (&&Strided, u64)| {
        Region::new(
            side.start,
            row.checked_mul(size)?,
            rows,
            pitch.checked_mul(size)?,
        )
    };
    let regions: Option<Vec<_>> = sides.iter().zip(pitches).map(region).collect();
    regions?.try_into().ok()
}
