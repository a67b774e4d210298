//! The rules for the buffers among a launch's arguments.

use graphfuse_plan::graph::{Access, Accesses};

use super::given::{Given, Lent};
use super::param::{Signature, each_buffer};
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

#[inline(always)]
fn check<S: Signature>(device: &Device, args: &S::Args<'_>) -> Result<()> {
    let mut is_plain = true;
    each_buffer::<S>(
        args,
        #[inline(always)]
        |index, ours, _| {
            is_plain = is_plain && check_one(device, ours).is_ok();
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
    match is_plain {
        true => Ok(()),
        false => check_closely::<S>(device, args),
    }
}

#[cold]
fn check_closely<S: Signature>(device: &Device, args: &S::Args<'_>) -> Result<()> {
    let (mut earlier, mut index, mut outcome) = (Vec::new(), 0, Ok(()));
    S::each(args, |given| {
        if let (Given::Memory(lent), Ok(())) = (given, &outcome) {
            let access = (lent.window.region()).map(|region| Access {
                region,
                writes: lent.writes,
            });
            outcome = check_one(device, &lent)
                .and_then(|()| access.map_or(Ok(()), |it| check_apart(&earlier, it)))
                .map_err(|error| error.at(format_args!("argument {index}")));
            earlier.extend(access.map(|it| (index, it)));
        }
        index += 1;
    });
    outcome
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

/// `earlier` has each access with its argument's index.
fn check_apart(earlier: &[(usize, Access)], new: Access) -> Result<()> {
    let meets = |(_, old): &&(_, Access)| old.conflicts_with(&new);
    let Some((index, _)) = earlier.iter().find(meets) else {
        return Ok(());
    };
    Err(Error::invalid(
        format_args!("it shares bytes with argument {index}, and one of the two is written"),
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
