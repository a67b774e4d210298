//! Which elements of a result each thread computes.

use graphfuse_codegen::{Index, Product, Variable};

/// A thread takes up to this many elements of one result without a loop.
const MOST_UNROLLED: u64 = 16;

/// How a body's threads share its results. An element is known by its place in its result's own order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Threads {
    /// Each result is cut into this many rows, and a thread takes one row of each.
    Rows(u64),
    /// Several threads share each row.
    Shared(Sharing),
    /// A block takes a tile of a product.
    Product {
        /// Its rows and columns.
        shape: [u64; 2],
        /// A tile's.
        tile: [u64; 2],
    },
    /// A thread takes this many elements, far apart, since their number has no useful factor.
    Spread(u64),
    /// A thread takes a small square, so that both sides of a transposition are read and written in runs.
    Tiles {
        /// The lengths of the axis along which the result is contiguous, and of that along which an operand is.
        lengths: [u64; 2],
        /// The square's side, where the lengths allow.
        side: u64,
    },
}

/// How threads share the rows of a reduction, and of the results around it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sharing {
    pub rows: u64,
    /// A row of the reduction's input has so many lines of so many elements. The other rows lie between its lines, as
    /// they are taken to in any result of that size.
    pub lengths: [u64; 2],
    /// So many threads take different lines, and so many share a line.
    pub threads: [u32; 2],
    /// The neighbours that one takes at once.
    pub run: u64,
    /// As a [body](graphfuse_codegen::Body::interleaved) has it.
    pub interleaved: u32,
}

/// Lanes that take runs of elements from lines, turn by turn.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    /// So many lines, of so many elements.
    pub lengths: [u64; 2],
    /// So many lanes take different lines, and so many share a line.
    pub lanes: [u64; 2],
    pub run: u64,
}

impl Walk {
    fn along_line(self) -> u64 {
        self.lengths[1].div_ceil(self.run * self.lanes[1])
    }

    /// The turns as one pass of a loop has them, and the passes, unless they are few enough for no loop. A thread takes
    /// `each` elements in a turn, and a pass must have a multiple of `together` turns.
    pub fn turns(self, each: u64, together: u64) -> (Vec<Index>, Option<u64>) {
        let (along, lines) = (self.along_line(), self.lengths[0].div_ceil(self.lanes[0]));
        // With whole lines in a pass, what ends a line is the same in each.
        let is_whole = together == 1 && lines > 1 && along * each <= 2 * MOST_UNROLLED;
        let (count, in_pass) = (along * lines, if is_whole { along } else { together });
        if count * each <= MOST_UNROLLED || count <= in_pass {
            return ((0..count as i64).map(Index::from).collect(), None);
        }
        let first = Index::variable(Variable::Turn, count.div_ceil(in_pass)).times(in_pass as i64);
        (
            (0..in_pass as i64)
                .map(|it| first.clone().shifted(it))
                .collect(),
            Some(count.div_ceil(in_pass)),
        )
    }

    /// What a lane takes in a turn: each element's line, and its place in that.
    pub fn elements(self, lane: &Index, turn: &Index) -> impl Iterator<Item = (Index, Element)> {
        let ([down, across], length, along) = (self.lanes, self.lengths[1], self.along_line());
        let (line, has_line) = bounded(
            lane.quotient(across)
                .plus(&turn.quotient(along), down as i64),
            self.lengths[0],
        );
        let run = lane
            .remainder(across)
            .plus(&turn.remainder(along), across as i64);
        (0..self.run as i64).map(move |at| {
            let (place, has_place) = bounded(run.times(self.run as i64).shifted(at), length);
            (
                line.clone(),
                Element {
                    place,
                    conditions: vec![has_line.clone(), has_place],
                },
            )
        })
    }
}

/// An element that a thread computes.
pub(super) struct Element {
    /// It always lies in the result.
    pub place: Index,
    /// The thread stores it only if each of these indices lies below its bound.
    pub conditions: Vec<(Index, u64)>,
}

fn bounded(index: Index, count: u64) -> (Index, (Index, u64)) {
    (index.clamped(count), (index, count))
}

/// The first row and column of the tile that has this number.
pub(super) fn corner(number: &Index, shape: [u64; 2], tile: [u64; 2]) -> [Index; 2] {
    let across = shape[1] / tile[1];
    [
        number.quotient(across).times(tile[0] as i64),
        number.remainder(across).times(tile[1] as i64),
    ]
}

impl Threads {
    /// For each axis of a tile: the elements that a thread takes, the threads in a tile, and the tiles.
    fn tiling(lengths: [u64; 2], side: u64) -> [[u64; 3]; 2] {
        [(lengths[0], 4), (lengths[1], 32)].map(|(length, threads)| {
            let run = side.min(1 << length.trailing_zeros());
            let threads = (length / run).next_power_of_two().min(threads);
            [run, threads, (length / run).div_ceil(threads)]
        })
    }

    /// The rows, the width and the interleaved rows of a body whose results have `numel` elements, where that matters.
    pub fn shape(self, numel: u64) -> (u64, u32, u32) {
        match self {
            Self::Rows(rows) => (rows, 1, 1),
            Self::Shared(it) => (it.rows, it.threads[0] * it.threads[1], it.interleaved),
            Self::Product { shape, tile } => (
                shape[0].div_ceil(tile[0]) * (shape[1] / tile[1]),
                Product::LANES,
                1,
            ),
            Self::Spread(each) => (numel.div_ceil(each), 1, 1),
            Self::Tiles { lengths, side } => {
                let in_plane = Self::tiling(lengths, side)
                    .iter()
                    .map(|it| it[1] * it[2])
                    .product::<u64>();
                (numel / (lengths[0] * lengths[1]) * in_plane, 1, 1)
            }
        }
    }

    /// A thread's elements of a result that has `numel`, and the turns of the loop around them, if there is one.
    pub fn elements(self, numel: u64) -> (Vec<Element>, Option<u64>) {
        let (rows, width, _) = self.shape(numel);
        let (row, lane) = (
            Index::variable(Variable::Row, rows),
            Index::variable(Variable::Lane, width.into()),
        );
        let run = |first: Index, count: u64, conditions: Vec<(Index, u64)>| {
            (0..count as i64).map(move |at| Element {
                place: first.clone().shifted(at),
                conditions: conditions.clone(),
            })
        };
        let each = numel / rows;
        match self {
            Self::Rows(_) => (
                run(row.times(each as i64), each, Vec::new()).collect(),
                None,
            ),
            Self::Shared(_) if each == 1 => (run(row, 1, vec![(lane, 1)]).collect(), None),
            Self::Shared(it) => {
                let (lines, lanes) = match each == it.lengths[0] * it.lengths[1] {
                    true => (it.lengths[0], it.threads.map(u64::from)),
                    false => (1, [1, width.into()]),
                };
                let length = each / lines;
                let run = if length.is_multiple_of(it.run) {
                    it.run
                } else {
                    1
                };
                let walk = Walk {
                    lengths: [lines, length],
                    lanes,
                    run,
                };
                let (turns, passes) = walk.turns(run, 1);
                let elements = turns.iter().flat_map(|turn| walk.elements(&lane, turn));
                let placed = |(line, it): (Index, Element)| Element {
                    place: it
                        .place
                        .plus(&row.clone().plus(&line, rows as i64), length as i64),
                    ..it
                };
                (elements.map(placed).collect(), passes)
            }
            Self::Product { shape, tile } => {
                let ([first, column], own) = (corner(&row, shape, tile), lane.quotient(tile[1]));
                let (input, has_input) = bounded(first.plus(&own.clamped(tile[0]), 1), shape[0]);
                let place = column
                    .plus(&lane.remainder(tile[1]), 1)
                    .plus(&input, shape[1] as i64);
                (
                    vec![Element {
                        place,
                        conditions: vec![(own, tile[0]), has_input],
                    }],
                    None,
                )
            }
            Self::Spread(each) => {
                let element = |at: u64| {
                    let (place, condition) =
                        bounded(row.clone().shifted((at * rows) as i64), numel);
                    Element {
                        place,
                        conditions: vec![condition],
                    }
                };
                ((0..each).map(element).collect(), None)
            }
            Self::Tiles { lengths, side } => {
                let [x, y] = Self::tiling(lengths, side);
                let mut below = 1;
                let [thread_x, thread_y, tile_x, tile_y, plane] = [x[1], y[1], x[2], y[2], rows]
                    .map(|count| {
                        let digit = row.quotient(below).remainder(count);
                        below = below.saturating_mul(count);
                        digit
                    });
                let (at_x, within_x) =
                    bounded(thread_x.plus(&tile_x, x[1] as i64), lengths[0] / x[0]);
                let (at_y, within_y) =
                    bounded(thread_y.plus(&tile_y, y[1] as i64), lengths[1] / y[0]);
                let [along, down] = lengths.map(|it| it as i64);
                let corner = plane
                    .times(along * down)
                    .plus(&at_y, along * y[0] as i64)
                    .plus(&at_x, x[0] as i64);
                let line = |at: i64| {
                    run(
                        corner.clone().shifted(at * along),
                        x[0],
                        vec![within_x.clone(), within_y.clone()],
                    )
                };
                ((0..y[0] as i64).flat_map(line).collect(), None)
            }
        }
    }
}
