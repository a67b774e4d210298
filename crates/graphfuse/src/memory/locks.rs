//! Keeping threads out of bytes that another thread writes, without ever hanging.
//!
//! A claim takes all its locks at once or none, so waiting for one never holds another. Only users'
//! code that runs under a claim can nest them, and a wait that would close a circle is refused.
//!
//! It imports only its parent's `Mutex` and `Condvar`, so that a model checker can supply its own.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::sync::{Condvar, Mutex, MutexGuard};

/// How often a waiting thread is asked whether it still wants to.
const TICK: Duration = Duration::from_millis(20);
/// Nobody gives way to a claim that one holder has kept out for longer. That holder may be waiting for
/// them, in a way that no table shows.
const LONGEST_COURTESY: Duration = Duration::from_secs(1);

/// Each lock's number, ascending, and whether it is wanted for writing. Readers share a lock.
pub(super) type Keys = Arc<[(usize, bool)]>;

#[derive(Default)]
pub(super) struct Locks {
    table: Mutex<Table>,
    changed: Condvar,
}

#[derive(Default)]
struct Table {
    held: Vec<Claim>,
    waiting: Vec<Claim>,
    claims: u64,
}

#[derive(Clone)]
struct Claim {
    /// Higher for a younger one.
    number: u64,
    thread: usize,
    keys: Keys,
    runs_user_code: bool,
    /// Since when it has kept another waiting.
    awaited: Option<Instant>,
}

/// The locks are held until this is dropped.
pub(super) struct Guard<'a>(&'a Locks, u64);

#[derive(Debug, PartialEq)]
pub(super) enum Refusal<E> {
    /// This thread itself holds one of the locks.
    Reentered,
    /// One of their holders waits, in the end, for a lock of this thread's.
    Circle,
    GaveUp(E),
}

impl Claim {
    fn delay(&self) -> Duration {
        self.awaited.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let mut both = [&self.keys, &other.keys];
        both.sort_by_key(|keys| keys.len());
        both[0].iter().any(|&(key, writes)| {
            let place = both[1].binary_search_by_key(&key, |it| it.0);
            place.is_ok_and(|place| writes || both[1][place].1)
        })
    }
}

impl Table {
    fn blockers<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Claim> {
        self.held.iter().filter(|held| held.conflicts_with(claim))
    }

    /// Readers that keep overlapping would starve a writer. So once only claims younger than a waiting
    /// one keep it out, no more join them, unless their thread holds locks and so may be waited for.
    fn owes_way(&self, claim: &Claim) -> bool {
        let is_starved = |older: &Claim| {
            (self.blockers(older))
                .all(|it| it.number > older.number && it.delay() < LONGEST_COURTESY)
        };
        let mut older = self.waiting.iter().filter(|it| it.number < claim.number);
        older.any(|it| it.conflicts_with(claim) && is_starved(it))
            && self.held.iter().all(|it| it.thread != claim.thread)
    }

    fn circle<E>(&self, claim: &Claim) -> Option<Refusal<E>> {
        let mut threads = Vec::from_iter(self.blockers(claim).map(|it| it.thread));
        if threads.contains(&claim.thread) {
            return Some(Refusal::Reentered);
        }
        let mut unvisited = Vec::from_iter(&self.waiting);
        while let Some(thread) = threads.pop() {
            if thread == claim.thread {
                return Some(Refusal::Circle);
            }
            let theirs = unvisited.extract_if(.., |it| it.thread == thread);
            threads.extend(theirs.flat_map(|it| self.blockers(it)).map(|it| it.thread));
        }
        None
    }

    /// Notes that `claim` waits, and gives the longest delay that users' code among its blockers has caused.
    fn user_code_delay(&mut self, claim: &Claim) -> Duration {
        for blocker in self.held.iter_mut().filter(|it| it.conflicts_with(claim)) {
            blocker.awaited.get_or_insert_with(Instant::now);
        }
        let user_code = self.blockers(claim).filter(|it| it.runs_user_code);
        user_code.map(Claim::delay).max().unwrap_or_default()
    }

    fn admits(&self, claim: &Claim) -> bool {
        self.blockers(claim).next().is_none() && !self.owes_way(claim)
    }
}

impl Locks {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// While it waits, `keep_waiting` is called now and then, under no mutex. It is told for how long
    /// users' code that holds one of the locks has kept others waiting.
    pub fn acquire<E>(
        &self,
        thread: usize,
        keys: Keys,
        runs_user_code: bool,
        keep_waiting: impl FnMut(Duration) -> Result<(), E>,
    ) -> Result<Guard<'_>, Refusal<E>> {
        let mut table = self.table();
        table.claims += 1;
        let number = table.claims;
        let claim = Claim {
            number,
            thread,
            keys,
            runs_user_code,
            awaited: None,
        };
        if table.admits(&claim) {
            table.held.push(claim);
        } else {
            table.waiting.push(claim.clone());
            drop(table);
            self.wait(claim, keep_waiting)?;
        }
        Ok(Guard(self, number))
    }

    #[cold]
    fn wait<E>(
        &self,
        claim: Claim,
        mut keep_waiting: impl FnMut(Duration) -> Result<(), E>,
    ) -> Result<(), Refusal<E>> {
        let (mut table, mut has_asked) = (self.table(), false);
        let outcome = loop {
            if table.admits(&claim) {
                break Ok(());
            }
            if let Some(refusal) = table.circle(&claim) {
                break Err(refusal);
            }
            if has_asked {
                let woken = self.changed.wait_timeout(table, TICK);
                table = woken.unwrap_or_else(PoisonError::into_inner).0;
            } else {
                let delay = table.user_code_delay(&claim);
                drop(table);
                let answer = keep_waiting(delay);
                table = self.table();
                if let Err(cause) = answer {
                    break Err(Refusal::GaveUp(cause));
                }
            }
            has_asked = !has_asked;
        };
        table.waiting.retain(|it| it.number != claim.number);
        table.held.extend(outcome.is_ok().then_some(claim));
        self.changed.notify_all();
        outcome
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let Self(locks, number) = *self;
        let mut table = locks.table();
        table.held.retain(|it| it.number != number);
        if !table.waiting.is_empty() {
            locks.changed.notify_all();
        }
    }
}
