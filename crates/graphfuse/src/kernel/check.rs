//! The rules for the buffers among a launch's arguments.

use std::fmt;

use graphfuse_plan::graph::{Access, Accesses};

use super::given::{Given, Lent};
use super::param::{Signature, count_buffers, each_buffer};
use crate::memory::{Use, Uses, Window};
use crate::{Device, Error, Result};

/// Arguments whose buffers suit their parameters, and share no byte unless both only read it.
pub(crate) struct CheckedArgs<'a, 'b, S: Signature>(pub(super) &'a S::Args<'b>);

impl<S: Signature> Copy for CheckedArgs<'_, '_, S> {}

impl<S: Signature> Clone for CheckedArgs<'_, '_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, 'b, S: Signature> CheckedArgs<'a, 'b, S> {
    #[inline(always)]
    pub fn new(device: &Device, args: &'a S::Args<'b>) -> Result<Self> {
        check::<S>(device, args).map(|()| Self(args))
    }

    /// Adds what the buffers read and write to `accesses`.
    #[inline(always)]
    pub fn list(self, accesses: &mut Accesses) {
        for writes in [false, true] {
            each_buffer::<S>(
                self.0,
                #[inline(always)]
                |_, _, span| {
                    if span.writes == writes
                        && let Some(region) = span.region()
                    {
                        accesses.add(Access { region, writes });
                    }
                },
            );
        }
    }

    /// The allocation behind each buffer.
    #[inline(always)]
    pub fn uses(self) -> Uses {
        let mut uses = Uses::new();
        each_buffer::<S>(
            self.0,
            #[inline(always)]
            |_, lent, _| uses.push(Use::new(&lent.window.allocation, lent.writes)),
        );
        uses
    }
}

/// More buffers than this are sorted, and not compared pair by pair.
const FEW: usize = 16;

#[inline(always)]
fn check<S: Signature>(device: &Device, args: &S::Args<'_>) -> Result<()> {
    let (mut is_plain, are_few) = (true, count_buffers::<S>(args) <= FEW);
    S::each(
        args,
        #[inline(always)]
        |_, given| is_plain = is_plain && check_given(device, &given).is_ok(),
    );
    if are_few {
        each_buffer::<S>(
            args,
            #[inline(always)]
            |index, ours, _| {
                each_buffer::<S>(
                    args,
                    #[inline(always)]
                    |earlier, theirs, _| {
                        if earlier < index && (ours.writes || theirs.writes) {
                            is_plain = is_plain && ours.window.is_far_from(theirs.window);
                        }
                    },
                );
            },
        );
    }
    match is_plain && (are_few || are_far_apart::<S>(args)) {
        true => Ok(()),
        false => check_closely::<S>(device, args),
    }
}

/// Whether no buffer starts before the end of another, unless both are only read.
fn are_far_apart<S: Signature>(args: &S::Args<'_>) -> bool {
    let mut all = Vec::new();
    each_buffer::<S>(args, |_, _, span| {
        all.extend(span.region().map(|it| (it.start(), it.end(), span.writes)))
    });
    all.sort_unstable();
    let (mut touched_to, mut written_to) = (0, 0);
    all.into_iter().all(|(start, end, writes)| {
        let is_clear = start >= if writes { touched_to } else { written_to };
        touched_to = touched_to.max(end);
        written_to = if writes { end } else { written_to };
        is_clear
    })
}

/// A buffer's argument, and its place there if that is a list of several.
#[derive(Clone, Copy)]
struct Position(usize, Option<usize>);

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1.map_or(Ok(()), |it| write!(f, "buffer {it} of "))?;
        write!(f, "argument {}", self.0)
    }
}

#[cold]
fn check_closely<S: Signature>(device: &Device, args: &S::Args<'_>) -> Result<()> {
    let (mut earlier, mut seen, mut outcome) = (Vec::new(), vec![0; S::SIZES.len()], Ok(()));
    S::each(args, |index, given| {
        if outcome.is_err() {
            return;
        }
        let (mut here, mut access) = (Position(index, None), None);
        if let Given::Memory(Lent { window, writes, .. }) = given {
            here.1 = (S::SIZES[index] > size_of::<u64>()).then_some(seen[index]);
            access = window.region().map(|region| Access { region, writes });
            seen[index] += 1;
        }
        outcome = check_given(device, &given)
            .and_then(|()| access.map_or(Ok(()), |it| check_apart(&earlier, it)))
            .map_err(|error| error.at(here));
        earlier.extend(access.map(|it| (here, it)));
    });
    outcome
}

#[inline(always)]
fn check_given(device: &Device, given: &Given<'_>) -> Result<()> {
    match given {
        Given::Value(_) => Ok(()),
        Given::Memory(lent) => check_one(device, lent),
        Given::TooMany { len, room } => Err(Error::invalid(
            format_args!("it has {len} buffers, but the parameter is a list of at most {room}"),
            "split them over several launches, or lengthen the list in the kernel and its declaration",
        )),
    }
}

#[inline(always)]
fn check_one(device: &Device, lent: &Lent<'_>) -> Result<()> {
    lent.window.require_usable(device, lent.writes)?;
    if !lent.gaps && !lent.window.is_contiguous() {
        return Err(Error::invalid(
            format_args!(
                "its rows have {} bytes and lie {} apart, but the parameter takes no gaps",
                lent.window.row, lent.window.pitch
            ),
            "pass one row, or declare the parameter as In2d or InOut2d",
        ));
    }
    Ok(())
}

fn check_apart(earlier: &[(Position, Access)], new: Access) -> Result<()> {
    let meets = |(_, old): &&(_, Access)| old.conflicts_with(&new);
    let Some((other, _)) = earlier.iter().find(meets) else {
        return Ok(());
    };
    Err(Error::invalid(
        format_args!("it shares bytes with {other}, and one of the two is written"),
        "pass buffers that lie apart; to work in place, take the buffer once, as InOut",
    ))
}

impl Window {
    /// Whether one ends before the other starts. If either is empty, the answer may be either.
    #[inline(always)]
    fn is_far_from(&self, other: &Self) -> bool {
        let end = |it: &Self| {
            let last_row = it.rows.wrapping_sub(1).wrapping_mul(it.pitch);
            it.start.wrapping_add(last_row.wrapping_add(it.row) as u64)
        };
        end(self) <= other.start || end(other) <= self.start
    }
}
