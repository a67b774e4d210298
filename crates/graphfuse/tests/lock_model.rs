//! The lock table under a model checker, which tries the threads' steps in many orders and fails on a
//! deadlock. No wait times out there, so each must end by the table's own rules.

#[path = "../src/memory/locks.rs"]
mod locks;

use std::sync::Arc;

use locks::{Guard, Locks, Refusal};
use shuttle::sync::atomic::{AtomicI32, Ordering::SeqCst};
use shuttle::{sync, thread};

const READ: bool = false;
const WRITE: bool = true;

/// One claim, and those that its thread makes while it has that.
type Nest = &'static [&'static [(usize, bool)]];

#[derive(Default)]
struct World {
    locks: Locks,
    /// By lock: one for each reader, and a hundred for each writer.
    inside: [AtomicI32; 3],
}

impl World {
    /// Gives whether every claim was granted.
    fn run(&self, thread: usize, nest: Nest) -> bool {
        let [keys, inner @ ..] = nest else {
            return true;
        };
        let granted: Result<Guard<'_>, Refusal<()>> =
            (self.locks).acquire(thread, (*keys).into(), true, |_| Ok(()));
        let Ok(_guard) = granted else {
            return false;
        };
        let weight = |writes| if writes { 100 } else { 1 };
        for &(lock, writes) in *keys {
            let others = self.inside[lock].fetch_add(weight(writes), SeqCst);
            assert!(
                others < if writes { 1 } else { 100 },
                "lock {lock} is shared with a writer"
            );
        }
        let all_granted = self.run(thread, inner);
        for &(lock, writes) in *keys {
            self.inside[lock].fetch_sub(weight(writes), SeqCst);
        }
        all_granted
    }
}

/// Runs each nest on a thread of its own, and gives the fewest and the most threads that were refused.
fn refusals(nests: &'static [Nest]) -> [usize; 2] {
    let seen = Arc::new(std::sync::Mutex::new(std::collections::BTreeSet::new()));
    let note = seen.clone();
    let scenario = move || {
        let world = Arc::new(World::default());
        let start = |(index, &nest)| {
            let world = world.clone();
            thread::spawn(move || world.run(index, nest))
        };
        let threads = Vec::from_iter(nests.iter().enumerate().map(start));
        let refused = threads
            .into_iter()
            .map(|it| usize::from(!it.join().unwrap()))
            .sum::<usize>();
        note.lock().unwrap().insert(refused);
    };
    let scheduler = shuttle::scheduler::RandomScheduler::new_from_seed(1, 5000);
    shuttle::Runner::new(scheduler, Default::default()).run(scenario);
    let seen = seen.lock().unwrap();
    [seen.first(), seen.last()].map(|it| *it.unwrap())
}

#[test]
fn claims_that_do_not_nest_are_all_granted() {
    let nests: &[Nest] = &[
        &[&[(0, READ), (1, WRITE)]],
        &[&[(0, WRITE), (1, READ)]],
        &[&[(0, READ)]],
        &[&[(0, READ), (2, WRITE)]],
    ];
    assert_eq!(refusals(nests), [0, 0]);
}

#[test]
fn a_claim_that_waits_keeps_nothing_from_a_slice() {
    let nests: &[Nest] = &[
        &[&[(0, WRITE)], &[(1, READ)]],
        &[&[(0, READ), (1, WRITE)]],
        &[&[(1, READ)]],
    ];
    assert_eq!(refusals(nests), [0, 0]);
}

#[test]
fn a_circle_costs_one_of_its_threads() {
    let two: &[Nest] = &[
        &[&[(0, WRITE)], &[(1, WRITE)]],
        &[&[(1, WRITE)], &[(0, WRITE)]],
    ];
    let three: &[Nest] = &[
        &[&[(0, WRITE)], &[(1, READ)]],
        &[&[(1, WRITE)], &[(2, READ)]],
        &[&[(2, WRITE)], &[(0, READ)]],
        &[&[(0, WRITE), (2, WRITE)]],
    ];
    assert_eq!([two, three].map(refusals), [[0, 1]; 2]);
}

#[test]
fn a_thread_may_read_again_but_not_write() {
    let reads: &[Nest] = &[&[&[(0, READ)], &[(0, READ)]], &[&[(0, WRITE)]]];
    let writes: &[Nest] = &[&[&[(0, READ)], &[(0, WRITE)]], &[&[(0, WRITE)]]];
    assert_eq!([reads, writes].map(refusals), [[0, 0], [1, 1]]);
}
