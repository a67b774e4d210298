//! Passes over many items, on threads whose stacks have room for long chains of statements.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

const STACK_BYTES: usize = 64 << 20;
const MOST_THREADS: usize = 16;
const ITEMS_FOR_A_THREAD: usize = 8;

/// The results are in the order of the items. Each thread takes the next that is left, since they differ in cost.
pub(crate) fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = match items.len().div_ceil(ITEMS_FOR_A_THREAD).min(MOST_THREADS) {
        few @ ..2 => few,
        many => many.min(thread::available_parallelism().map_or(1, NonZero::get)),
    };
    let next = AtomicUsize::new(0);
    let take = || {
        let at = next.fetch_add(1, Ordering::Relaxed);
        Some((at, work(items.get(at)?)))
    };
    let mut done = thread::scope(|scope| {
        let start = |_| {
            thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || Vec::from_iter(std::iter::from_fn(take)))
                .expect("a thread can be started")
        };
        Vec::from_iter(
            Vec::from_iter((0..threads).map(start))
                .into_iter()
                .flat_map(|it| it.join().unwrap_or_else(|it| std::panic::resume_unwind(it))),
        )
    });
    done.sort_unstable_by_key(|it| it.0);
    done.into_iter().map(|it| it.1).collect()
}
