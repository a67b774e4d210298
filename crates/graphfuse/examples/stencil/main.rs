//! Heat spreading over a plate that is cut into tiles. Before each step, every tile's halo is filled
//! from the boundary or copied from its neighbour. The answer is checked against one undivided plate.
#![allow(unsafe_code)]

use graphfuse::{Buffer, Device, Graph, In2d, InOut2d, Kernel, Launch, Module, Result};

/// The plate has this many tiles each way, each with this many cells each way.
const TILES: usize = 3;
const CELLS: usize = 30;
const SIDE: usize = TILES * CELLS;
const STEPS: usize = 100;
const HOT: f32 = 100.0;
const COLD: f32 = -5.0;

type Relax = (InOut2d<f32>, In2d<f32>, usize, usize, usize);

fn declare(device: &Device) -> Result<Kernel<Relax>> {
    let relax = Module::from_ptx(include_str!("kernels.ptx"))
        .kernel::<Relax>("relax")
        .require(
            "the shape is next's, and old has a halo round it",
            |_, (next, old, pitch, width, height)| {
                let shape = |it: &Buffer<f32>| (it.pitch(), it.width(), it.height());
                shape(next) == (pitch, width, height)
                    && shape(old) == (pitch, width + 2, height + 2)
            },
        )
        .cpu(|_, (mut next, old, _, width, height)| {
            for (y, x) in (0..height).flat_map(|y| (0..width).map(move |x| (y, x))) {
                next[y][x] =
                    0.25 * (old[y][x + 1] + old[y + 2][x + 1] + old[y + 1][x] + old[y + 1][x + 2]);
            }
        });
    // SAFETY: it writes `width` × `height` cells of `next`, and reads one more all round in `old`.
    unsafe { relax.declare(device) }
}

/// Gives each tile its halo. The left edge of the plate is hot, and the others are cold.
fn exchange(graph: &mut Graph, tiles: &[Buffer<f32>]) -> Result<()> {
    let row = |tile: usize, y: usize| tiles[tile].view(y..=y, 1..=CELLS);
    let column = |tile: usize, x: usize| tiles[tile].view(1..=CELLS, x..=x);
    for tile in 0..tiles.len() {
        let (down, across) = (tile / TILES, tile % TILES);
        let sides = [
            (
                row(tile, 0)?,
                (down > 0).then(|| row(tile - TILES, CELLS)),
                COLD,
            ),
            (
                row(tile, CELLS + 1)?,
                (down + 1 < TILES).then(|| row(tile + TILES, 1)),
                COLD,
            ),
            (
                column(tile, 0)?,
                (across > 0).then(|| column(tile - 1, CELLS)),
                HOT,
            ),
            (
                column(tile, CELLS + 1)?,
                (across + 1 < TILES).then(|| column(tile + 1, 1)),
                COLD,
            ),
        ];
        for (halo, neighbour, boundary) in sides {
            match neighbour {
                Some(cells) => graph.copy(halo, cells?)?,
                None => graph.fill(halo, boundary)?,
            };
        }
    }
    Ok(())
}

fn tiled(device: &Device) -> Result<Vec<f32>> {
    let relax = declare(device)?;
    let tiles = || {
        Result::<Vec<_>>::from_iter(
            (0..TILES * TILES).map(|_| device.alloc_2d(CELLS + 2, CELLS + 2)),
        )
    };
    let (even, odd) = (tiles()?, tiles()?);
    let inside = |tile: &Buffer<f32>| tile.view(1..=CELLS, 1..=CELLS);
    let launch = Launch::new([CELLS.div_ceil(16) as u32; 2], [16, 16]);

    let mut graph = device.graph();
    for (old, next) in [(&even, &odd), (&odd, &even)] {
        exchange(&mut graph, old)?;
        for (old, next) in old.iter().zip(next) {
            graph.kernel(
                &relax,
                launch,
                (&inside(next)?, old, old.pitch(), CELLS, CELLS),
            )?;
        }
    }
    let mut two_steps = graph.build()?;
    let report = two_steps.report();
    println!(
        "{device}: {} nodes run as {}",
        report.nodes(),
        report.nodes_after()
    );
    for _ in 0..STEPS / 2 {
        two_steps.launch()?;
    }

    let (plate, mut gather) = (device.alloc_2d(SIDE, SIDE)?, device.graph());
    for (index, tile) in even.iter().enumerate() {
        let (top, left) = (index / TILES * CELLS, index % TILES * CELLS);
        gather.copy(
            plate.view(top..top + CELLS, left..left + CELLS)?,
            inside(tile)?,
        )?;
    }
    gather.build()?.launch()?;
    plate.download()
}

fn undivided() -> Vec<f32> {
    (0..STEPS).fold(vec![0.0; SIDE * SIDE], |old, _| {
        let cell = |i: usize| {
            let (y, x) = (i / SIDE, i % SIDE);
            let above = if y > 0 { old[i - SIDE] } else { COLD };
            let below = if y + 1 < SIDE { old[i + SIDE] } else { COLD };
            let left = if x > 0 { old[i - 1] } else { HOT };
            let right = if x + 1 < SIDE { old[i + 1] } else { COLD };
            0.25 * (above + below + left + right)
        };
        (0..SIDE * SIDE).map(cell).collect()
    })
}

fn main() -> Result<()> {
    let expected = undivided();
    for device in [Ok(Device::cpu()), Device::cuda(0)] {
        let Ok(device) = device.inspect_err(|why| println!("cuda: skipped, because {why}")) else {
            continue;
        };
        assert!(tiled(&device)? == expected);
        println!("{device}: after {STEPS} steps, every cell equals the undivided plate's");
    }
    Ok(())
}
