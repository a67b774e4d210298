//! A decode loop over a paged KV cache. On every step the scheduler moves some blocks, and the kernels
//! get new arguments, in a graph that is instantiated once. The host never waits until the end. The
//! tokens are checked against the same model over a flat array.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use graphfuse::{Device, Entry, In, InOut, Kernel, Launch, Module, Result, Update};

const BLOCK: usize = 16;
const BLOCKS: usize = 40;
const STEPS: usize = 500;
const FIRST_TOKEN: u32 = 1234;

type Append = (InOut<u32>, usize, In<u32>, usize);
type Attend = (InOut<u32>, usize, In<u32>, usize, In<u32>);

fn entry_of(token: u32, position: usize) -> u32 {
    token
        .wrapping_mul(2_654_435_761)
        .wrapping_add(position as u32)
}

fn next_token(length: usize, entry: impl Fn(usize) -> u32) -> u32 {
    (0..length).fold(0u32, |sum, i| {
        sum.wrapping_add(entry(i) >> ((length - i) % 7))
    }) % 50_000
}

fn declare(device: &Device) -> Result<(Kernel<Append>, Kernel<Attend>)> {
    let module = Module::from_ptx(include_str!("kernels.ptx"));
    let append = module
        .kernel::<Append>("append")
        .require(
            "the slot and the position exist",
            |_, (cache, slot, tokens, position)| slot < cache.len() && position < tokens.len(),
        )
        .cpu(|_, (cache, slot, tokens, position)| {
            cache[slot] = entry_of(tokens[position], position)
        });
    let attend = module
        .kernel::<Attend>("attend")
        .require("it is one warp", |launch, _| *launch == Launch::new(1, 32))
        .require(
            "the buffers hold the length and the blocks",
            |_, (tokens, length, cache, blocks, table)| {
                length < tokens.len()
                    && length.div_ceil(BLOCK) <= table.len()
                    && blocks <= cache.len() / BLOCK
            },
        )
        .cpu(|_, (tokens, length, cache, _, table)| {
            tokens[length] = next_token(length, |i| {
                cache[table[i / BLOCK] as usize * BLOCK + i % BLOCK]
            });
        });
    // SAFETY: the rules bound every index but the table's, which `attend` checks itself.
    unsafe { Ok((append.declare(device)?, attend.declare(device)?)) }
}

fn paged(device: &Device) -> Result<Vec<u32>> {
    let ((append, attend), thread, warp) =
        (declare(device)?, Launch::new(1, 1), Launch::new(1, 32));
    let (cache, table) = (
        device.alloc::<u32>(BLOCKS * BLOCK)?,
        device.alloc::<u32>(BLOCKS)?,
    );
    let tokens = device.alloc(STEPS + 1)?;
    tokens.slice(..1)?.upload(&[FIRST_TOKEN])?;
    let block = |index: usize| cache.slice(index * BLOCK..(index + 1) * BLOCK);

    // Each node starts out touching all that it ever will, so that no update needs a new edge.
    let mut graph = device.graph();
    let moves = graph
        .named("move blocks")
        .batch([Entry::zero(&cache), Entry::zero(&table)])?;
    let store = graph.kernel(&append, thread, (&cache, 0, &tokens, 0))?;
    let pick = graph.kernel(&attend, warp, (&tokens, 1, &cache, BLOCKS, &table))?;
    let mut step = graph.build()?;

    let (mut free, mut pages, mut moved) = (VecDeque::from_iter(0..BLOCKS), Vec::new(), 0);
    for position in 0..STEPS {
        if position % BLOCK == 0 {
            pages.extend(free.pop_front());
        }
        // The newest page moves on every step, and so does every fifth of the others.
        let mut entries = Vec::new();
        for page in (0..pages.len())
            .rev()
            .filter(|page| page % 5 == position % 5 || page == &(position / BLOCK))
        {
            let new = free.pop_front().expect("there are spare blocks");
            let old = std::mem::replace(&mut pages[page], new);
            entries.push(Entry::copy(block(new)?, block(old)?));
            entries.push(Entry::fill(table.slice(page..=page)?, new as u32));
            free.push_back(old);
            moved += 1;
        }
        let slot = pages[position / BLOCK] * BLOCK + position % BLOCK;
        let updates = [
            step.batch(moves, entries)?,
            step.kernel(store, &append, thread, (&cache, slot, &tokens, position))?,
            step.kernel(
                pick,
                &attend,
                warp,
                (&tokens, position + 1, &cache, BLOCKS, &table),
            )?,
        ];
        assert!(
            updates.iter().all(|update| *update == Update::InPlace),
            "{updates:?}"
        );
        step.launch()?;
    }
    println!("{device}: {STEPS} steps moved {moved} blocks, and none instantiated the graph again");
    tokens.download()
}

fn flat() -> Vec<u32> {
    let mut tokens = vec![FIRST_TOKEN];
    for length in 1..=STEPS {
        tokens.push(next_token(length, |i| entry_of(tokens[i], i)));
    }
    tokens
}

fn main() -> Result<()> {
    let expected = flat();
    for device in [Ok(Device::cpu()), Device::cuda(0)] {
        let Ok(device) = device.inspect_err(|why| println!("cuda: skipped, because {why}")) else {
            continue;
        };
        assert_eq!(paged(&device)?, expected);
        println!(
            "{device}: the tokens are the flat model's, ending in {:?}",
            &expected[STEPS - 2..]
        );
    }
    Ok(())
}
