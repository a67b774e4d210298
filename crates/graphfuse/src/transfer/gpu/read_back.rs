//! The fills and copies that a launch of one of our batch kernels does, from its argument.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use graphfuse_plan::Op;

use super::kernels::BatchKernel;
use super::packing::{self, Field};
use super::pieces::{CLASSES, Piece};
use super::wave::Run;
use crate::device::Gpu;
use crate::driver::{Graph, Node};

/// A larger table is not worth fetching for a report.
const MOST_PIECES: u64 = 1 << 20;

/// Takes the next member of an argument.
fn next<T: Pod>(argument: &mut &[u8]) -> Option<T> {
    (argument.split_off(..size_of::<T>())).map(bytemuck::pod_read_unaligned)
}

/// The first piece that the runs name, and their number.
fn span(runs: [Run; CLASSES]) -> (u64, u64) {
    let used = runs.iter().filter(|run| run.first_piece < run.end_piece);
    let first = used.clone().map(|run| run.first_piece).min().unwrap_or(0);
    let end = used.map(|run| run.end_piece).max().unwrap_or(0);
    (first.into(), (end - first).into())
}

/// An op for each piece, in an order that the launch may run them in. `None` for any other kernel.
pub(crate) fn read_back(gpu: &Gpu, graph: &mut Graph, node: Node) -> Option<Vec<Op>> {
    const PIECE: u64 = size_of::<Piece>() as u64;
    let (which, argument) = graph.first_argument(node, BatchKernel::loaded(gpu))?;
    let argument = &mut &argument[..];
    // These are the structs of `kernels/batch.cu`.
    let pieces: Vec<Piece> = match which {
        BatchKernel::Few(_) | BatchKernel::FewBytes | BatchKernel::Wide(_) => {
            (0..span(next(argument)?).1)
                .map_while(|_| next(argument))
                .collect()
        }
        BatchKernel::Many(_) | BatchKernel::Serial => {
            let ([table, _], (first, count)): ([u64; 2], _) =
                (next(argument)?, span(next(argument)?));
            fetch(gpu, table + first * PIECE, count, 1)?
        }
        BatchKernel::Steps => {
            let [table, steps]: [u64; 2] = next(argument)?;
            fetch(gpu, table, steps.checked_sub(table)? / PIECE, 1)?
        }
        BatchKernel::Packed(words) => {
            let (table, fields, _): (u64, [Field; 4], u64) =
                (next(argument)?, next(argument)?, next(argument)?);
            let records: Vec<u32> = fetch(gpu, table, span(next(argument)?).1, words)?;
            (records.chunks(words).map(|it| packing::unpack(it, fields))).collect()
        }
    };
    pieces.iter().map(Piece::op).collect()
}

fn fetch<T: Pod + Zeroable>(gpu: &Gpu, table: u64, pieces: u64, each: usize) -> Option<Vec<T>> {
    let mut records = (pieces <= MOST_PIECES).then(|| vec![T::zeroed(); pieces as usize * each])?;
    gpu.context.read(cast_slice_mut(&mut records), table).ok()?;
    Some(records)
}
