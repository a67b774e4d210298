//! Which statement makes each operand, and which results something else needs in memory.

use std::collections::HashMap;

use crate::ir::statement::{Form, Statement, Touch, Unit};

/// An operand that more statements have written parts of is read from memory.
const MOST_PRODUCERS: usize = 32;

/// Units that may be reordered, in the order of their capture.
pub(super) struct Dataflow<'a> {
    pub units: &'a [Unit],
    /// For each statement, by the numbers of its operands.
    pub sources: Vec<Vec<Source>>,
    /// Whether a statement's result must be in memory.
    pub is_needed: Vec<bool>,
}

/// The statements that an operand can be computed from, in place of reading it.
#[derive(Clone, Default)]
pub(super) struct Source {
    /// Each has written a part. The latest is first.
    pub producers: Vec<usize>,
    /// Whether they have written all of it.
    pub is_whole: bool,
}

impl<'a> Dataflow<'a> {
    /// `is_private` tells the values that nothing else can see.
    pub fn new(units: &'a [Unit], is_private: impl Fn(usize) -> bool) -> Self {
        let (count, mut writers) = (units.len(), HashMap::<_, Vec<(usize, &Touch)>>::new());
        let (mut sources, mut is_needed) = (vec![Vec::new(); count], vec![false; count]);
        for (unit, own) in units.iter().enumerate() {
            let visible =
                |it: &Touch| visible(units, writers.get(&it.value).map_or(&[], |it| it), it);
            match &own.statement {
                Some(statement) => {
                    is_needed[unit] = statement.may_fail();
                    sources[unit].resize(statement.operands.len(), Source::default());
                    for ((at, operand), read) in statement.operands().zip(&own.reads) {
                        let source = visible(read);
                        let is_alike = |&it: &usize| {
                            units[it].statement.as_ref().is_some_and(|it| {
                                it.out.dtype == operand.dtype
                                    && !matches!(it.form, Form::Scatter(..))
                            })
                        };
                        match source.producers.len() <= MOST_PRODUCERS
                            && !statement.loads(at)
                            && source.producers.iter().all(is_alike)
                        {
                            true => sources[unit][at] = source,
                            false => source
                                .producers
                                .into_iter()
                                .for_each(|it| is_needed[it] = true),
                        }
                    }
                }
                None => (own
                    .reads
                    .iter()
                    .chain(&own.writes)
                    .flat_map(|it| visible(it).producers))
                .for_each(|it| is_needed[it] = true),
            }
            own.writes
                .iter()
                .for_each(|it| writers.entry(it.value).or_default().push((unit, it)));
        }
        for (_, writers) in writers.iter().filter(|it| !it.0.is_some_and(&is_private)) {
            for (at, (unit, write)) in writers.iter().enumerate() {
                is_needed[*unit] |= !writers[at + 1..]
                    .iter()
                    .any(|it| units[it.0].surely_writes(&write.view));
            }
        }
        Self {
            units,
            sources,
            is_needed,
        }
    }

    pub fn is_captured(&self, unit: usize) -> bool {
        self.units[unit].statement.is_none()
    }

    pub fn statement(&self, unit: usize) -> &'a Statement {
        self.units[unit]
            .statement
            .as_ref()
            .expect("only statements are computed")
    }

    /// The statements that a unit's operands may be computed from.
    pub fn producers(&self, unit: usize) -> impl Iterator<Item = usize> {
        self.sources[unit]
            .iter()
            .flat_map(|it| &it.producers)
            .copied()
    }
}

/// Those of a value's `writers` whose bytes `read` may get.
fn visible(units: &[Unit], writers: &[(usize, &Touch)], read: &Touch) -> Source {
    let mut source = Source::default();
    for &(unit, write) in writers.iter().rev() {
        let is_hidden = |later: &usize| {
            units[*later].surely_writes(&write.view)
                && units[*later].writes[0].view.contains(&write.view)
        };
        if write.view.overlaps(&read.view)
            && !source.producers.iter().take(MOST_PRODUCERS).any(is_hidden)
        {
            source.producers.push(unit);
        }
        if units[unit].surely_writes(&read.view) && !source.producers.is_empty() {
            source.is_whole = true;
            break;
        }
    }
    source
}
