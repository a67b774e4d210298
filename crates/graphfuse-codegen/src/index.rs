//! Integer expressions of a thread's place, kept in a form in which equal ones mostly look equal.
//!
//! That is what lets a kernel compute a value once, load whole vectors, and see that a thread reads only
//! what it writes itself.

use std::fmt::Write;
use std::sync::Arc;

/// What tells one thread's work from another's, and one turn of a loop from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Variable {
    /// Which of a body's rows the thread works on.
    Row,
    /// Which of that row's threads it is.
    Lane,
    /// The counter of the loop around the expression.
    Turn,
}

/// A constant plus multiples of terms that are never negative.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Index {
    /// In order, each once, and none with a factor of 0.
    terms: Vec<(Term, i64)>,
    /// The constant.
    pub offset: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Term {
    /// With the number of its values.
    Variable(Variable, i64),
    Quotient(Arc<Index>, i64),
    Remainder(Arc<Index>, i64),
    /// The nearest number from 0 to this one.
    Clamped(Arc<Index>, i64),
}

impl Term {
    fn highest(&self) -> i64 {
        match self {
            Self::Variable(_, count) | Self::Remainder(_, count) => count - 1,
            Self::Quotient(of, by) => of.range().1 / by,
            Self::Clamped(_, last) => *last,
        }
    }

    fn inner(&self) -> Option<&Index> {
        match self {
            Self::Variable(..) => None,
            Self::Quotient(of, _) | Self::Remainder(of, _) | Self::Clamped(of, _) => Some(of),
        }
    }
}

impl From<i64> for Index {
    fn from(offset: i64) -> Self {
        Self {
            terms: Vec::new(),
            offset,
        }
    }
}

impl From<Term> for Index {
    fn from(term: Term) -> Self {
        Self {
            terms: vec![(term, 1)],
            offset: 0,
        }
    }
}

impl Index {
    /// A variable that takes the values below `count`.
    pub fn variable(variable: Variable, count: u64) -> Self {
        match count {
            0 | 1 => 0.into(),
            _ => Term::Variable(variable, count as i64).into(),
        }
    }

    /// Bounds on its value, both included.
    pub fn range(&self) -> (i64, i64) {
        self.terms
            .iter()
            .fold((self.offset, self.offset), |(low, high), (term, factor)| {
                let reach = term.highest() * factor;
                (low + reach.min(0), high + reach.max(0))
            })
    }

    /// Whether it lies in `0..count`, if that is the same for every thread.
    pub fn is_within(&self, count: u64) -> Option<bool> {
        match self.range() {
            (low, high) if low >= 0 && high < count as i64 => Some(true),
            (low, high) if high < 0 || low >= count as i64 => Some(false),
            _ => None,
        }
    }

    /// Whether it changes with `variable`.
    pub fn depends_on(&self, variable: Variable) -> bool {
        self.terms.iter().any(|(term, _)| match term {
            Term::Variable(it, _) => *it == variable,
            _ => term.inner().is_some_and(|it| it.depends_on(variable)),
        })
    }

    /// It plus a constant.
    #[must_use]
    pub fn shifted(mut self, by: i64) -> Self {
        self.offset += by;
        self
    }

    /// It plus `factor` times `other`.
    #[must_use]
    pub fn plus(mut self, other: &Self, factor: i64) -> Self {
        self.offset += other.offset * factor;
        for (term, own) in other.terms.iter().filter(|_| factor != 0) {
            match self.terms.binary_search_by(|it| it.0.cmp(term)) {
                Ok(at) => self.terms[at].1 += own * factor,
                Err(at) => self.terms.insert(at, (term.clone(), own * factor)),
            }
        }
        self.terms.retain(|it| it.1 != 0);
        self.with_digits_joined()
    }

    /// It times `factor`.
    #[must_use]
    pub fn times(&self, factor: i64) -> Self {
        Self::default().plus(self, factor)
    }

    /// `x % n + x / n % m * n` is `x % (n * m)`, and `x % n + x / n * n` is `x`.
    fn with_digits_joined(mut self) -> Self {
        for low in 0..self.terms.len() {
            let (Term::Remainder(of, base), factor) = self.terms[low].clone() else {
                continue;
            };
            for high in (0..self.terms.len()).filter(|&it| self.terms[it].1 == factor * base) {
                let (upper, whole) = (
                    Self::from(self.terms[high].0.clone()),
                    of.quotient(base as u64),
                );
                let joined = match &self.terms[high].0 {
                    _ if upper == whole => (*of).clone(),
                    Term::Remainder(above, count) if **above == whole => {
                        of.remainder((base * count) as u64)
                    }
                    _ => continue,
                };
                self.terms.remove(low.max(high));
                self.terms.remove(low.min(high));
                return self.plus(&joined, factor);
            }
        }
        self
    }

    /// `(q, r)` with `self = by * q + r`, and no part of `r` negative or as large as `by`.
    fn split(&self, by: i64) -> (Self, Self) {
        let part = |take: fn(i64, i64) -> i64| Self {
            terms: (self
                .terms
                .iter()
                .filter(|it| take(it.1, by) != 0)
                .map(|it| (it.0.clone(), take(it.1, by))))
            .collect(),
            offset: take(self.offset, by),
        };
        (part(i64::div_euclid), part(i64::rem_euclid))
    }

    /// The largest `(unit, upper, lower)` with `self = unit * upper + lower`, `lower < unit` and `unit` dividing `by`.
    fn factored(&self, by: i64) -> Option<(i64, Self, Self)> {
        let mut factors = Vec::from_iter(self.terms.iter().map(|it| it.1));
        factors.sort_unstable_by(|a, b| b.cmp(a));
        let units = factors.into_iter().scan(by, |unit, factor| {
            *unit = gcd(*unit, factor);
            Some(*unit)
        });
        let mut splits = units
            .take_while(|&it| it > 1)
            .map(|unit| (unit, self.split(unit)));
        splits
            .find(|(unit, (_, lower))| lower.range().1 < *unit)
            .map(|(unit, (upper, lower))| (unit, upper, lower))
    }

    fn only_term(&self) -> Option<&Term> {
        match &self.terms[..] {
            [(term, 1)] if self.offset == 0 => Some(term),
            _ => None,
        }
    }

    /// It divided by `by`, rounded down.
    #[must_use]
    pub fn quotient(&self, by: u64) -> Self {
        let (by, (whole, rest)) = (by as i64, self.split(by as i64));
        if rest.range().1 < by {
            return whole;
        }
        let more = match (rest.only_term(), rest.factored(by)) {
            (Some(Term::Quotient(of, first)), _) => of.quotient((first * by) as u64),
            (Some(Term::Remainder(of, count)), _) if count % by == 0 => {
                of.quotient(by as u64).remainder((count / by) as u64)
            }
            (_, Some((unit, upper, _))) => upper.quotient((by / unit) as u64),
            _ => Term::Quotient(rest.into(), by).into(),
        };
        whole.plus(&more, 1)
    }

    /// What is left of that. It is never negative.
    #[must_use]
    pub fn remainder(&self, by: u64) -> Self {
        let (by, rest) = (by as i64, self.split(by as i64).1);
        match (rest.only_term(), rest.factored(by)) {
            _ if rest.range().1 < by => rest,
            (Some(Term::Remainder(of, count)), _) if count % by == 0 => of.remainder(by as u64),
            (_, Some((unit, upper, lower))) => {
                lower.plus(&upper.remainder((by / unit) as u64), unit)
            }
            _ => Term::Remainder(rest.into(), by).into(),
        }
    }

    /// A shorter way to ask whether it lies in `0..count`, which the elements of a vector then share.
    pub fn coarsely(&self, count: u64) -> (Self, u64) {
        match self.factored(count as i64) {
            Some((unit, upper, _)) => (upper, count / unit as u64),
            None => (self.clone(), count),
        }
    }

    /// A number in `0..count`: itself, if it lies there. Neighbours in a vector stay neighbours.
    #[must_use]
    pub fn clamped(&self, count: u64) -> Self {
        match self.is_within(count) {
            _ if count == 1 => 0.into(),
            Some(true) => self.clone(),
            Some(false) => self.range().0.clamp(0, count as i64 - 1).into(),
            None => match self.factored(count as i64) {
                Some((unit, upper, lower)) => lower.plus(&upper.clamped(count / unit as u64), unit),
                None => Term::Clamped(self.clone().into(), count as i64 - 1).into(),
            },
        }
    }

    /// Its value, given those of the row, the lane and the turn.
    pub fn evaluate(&self, place: [i64; 3]) -> i64 {
        let value = |term: &Term| match term {
            Term::Variable(it, _) => place[*it as usize],
            Term::Quotient(of, by) => of.evaluate(place) / by,
            Term::Remainder(of, by) => of.evaluate(place) % by,
            Term::Clamped(of, last) => of.evaluate(place).clamp(0, *last),
        };
        self.offset + self.terms.iter().map(|it| value(&it.0) * it.1).sum::<i64>()
    }

    /// `[step, count]`, if it grows by one with each `step` rows, for `count` such steps.
    pub fn contiguous_digit(&self) -> Option<[u64; 2]> {
        let (term, _) = self.terms.iter().find(|it| it.1 == 1)?;
        let count = term.highest() + 1;
        let term = match term {
            Term::Remainder(of, _) => of.only_term()?,
            other => other,
        };
        match term {
            Term::Quotient(of, step) if matches!(of.only_term()?, Term::Variable(..)) => {
                Some([*step as u64, count as u64])
            }
            _ => None,
        }
    }

    /// Its value, if that is the same for every thread.
    pub fn constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.offset)
    }

    /// It without its constant.
    #[must_use]
    pub fn varying(&self) -> Self {
        self.clone().shifted(-self.offset)
    }

    /// Whether all but its constant is a multiple of `step`.
    pub fn moves_by(&self, step: i64) -> bool {
        self.terms.iter().all(|it| it.1 % step == 0)
    }

    /// Whether it and every part of it fit 31 bits.
    pub(crate) fn is_narrow(&self) -> bool {
        let (low, high) = self.range();
        low > i32::MIN.into()
            && high < i32::MAX.into()
            && self
                .terms
                .iter()
                .filter_map(|it| it.0.inner())
                .all(Self::is_narrow)
    }

    /// In C, over unsigned numbers with this suffix. Those wrap, so a negative part does no harm.
    pub(crate) fn c_text(&self, suffix: &str) -> String {
        let mut text = String::from("(");
        for (term, factor) in &self.terms {
            text += if *factor < 0 { "-" } else { "+" };
            _ = match term {
                Term::Variable(it, _) => write!(text, "{}", ["row", "lane", "turn"][*it as usize]),
                Term::Quotient(of, by) => write!(text, "{}/{by}{suffix}", of.c_text(suffix)),
                Term::Remainder(of, by) => write!(text, "{}%{by}{suffix}", of.c_text(suffix)),
                Term::Clamped(of, last) => {
                    write!(text, "clamped({},{last}{suffix})", of.c_text(suffix))
                }
            };
            if factor.abs() != 1 {
                _ = write!(text, "*{}{suffix}", factor.abs());
            }
        }
        if self.offset != 0 || self.terms.is_empty() {
            _ = write!(text, "{:+}{suffix}", self.offset);
        }
        // A leading sign would bind more tightly than a division.
        text.replacen("(+", "(", usize::from(text.starts_with("(+")))
            .replacen("(-", "(0-", usize::from(text.starts_with("(-")))
            + ")"
    }
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
