//! From a trace's operators to units: statements where a formula has matched, and else captured nodes.

use std::ops::Range;

use graphfuse_codegen::Launch;
use rangemap::RangeMap;

use super::lower::{Family, Recipe, Variants, node_name};
use super::parts::{Part, family, parts};
use super::sample::Matches;
use crate::graph::Kind;
use crate::ir::statement::{Statement, Touch, Unit};
use crate::trace::{Operator, Trace, ValueId};
use crate::{NodeId, Region, View};

/// Operators take their partial results from this much scratch memory in turn, and then from its start again.
const SCRATCH_BYTES: u64 = 4 << 20;

/// Why an operator keeps its kernels, though others of its kind need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    /// It is elementwise, and has no formula.
    NoFormula,
    /// It has one, but not for such arguments.
    Arguments,
    /// PyTorch's kernel left other bits than each formula, or its sample ran another kernel.
    NotMatched,
    /// One of its results shares bytes with another of its tensors, or lies in several blocks.
    Aliased,
}

/// One operator in both forms.
pub(super) struct Lowered {
    pub captured: Unit,
    /// `Err(None)` if nobody would expect a formula.
    pub formulas: Result<Formulas, Option<Refusal>>,
}

pub(super) struct Formulas {
    /// Those of its nodes that stay, as one of the units.
    pub kept_nodes: Range<usize>,
    pub units: Vec<Unit>,
}

struct Lowering<'a> {
    trace: &'a Trace,
    matches: &'a Matches,
    holders: Holders,
    /// The values that the present operator has allocated, or that were allocated just before it.
    new_values: Range<ValueId>,
    scratch: u64,
}

/// Each operator's partial results count as one more value, numbered after the trace's own.
pub(super) fn lower_all(trace: &Trace, matches: &Matches) -> Vec<Lowered> {
    let mut lowering = Lowering {
        trace,
        matches,
        holders: Holders::default(),
        new_values: 0..0,
        scratch: Launch::SCRATCH,
    };
    (0..trace.operators.len())
        .map(|at| lowering.operator(at))
        .collect()
}

impl Lowering<'_> {
    fn operator(&mut self, at: usize) -> Lowered {
        let (trace, operator) = (self.trace, &self.trace.operators[at]);
        let first = self.new_values.end;
        let new = trace.values[first..]
            .iter()
            .take_while(|it| it.allocated < Some(operator.times.end));
        self.new_values = first..first + new.count();
        self.holders.0.extend(
            self.new_values
                .clone()
                .map(|id| (trace.values[id].block.span(), id)),
        );
        self.holders.0.insert(
            Launch::SCRATCH..Launch::SCRATCH + SCRATCH_BYTES,
            trace.values.len() + at,
        );
        let spans = |views: &[View]| Vec::from_iter(views.iter().filter_map(View::span));
        let [reads, writes] = match &trace.accesses[at] {
            Ok(it) => [it.reads().into(), it.writes().into()],
            Err(_) => [spans(&operator.reads), spans(&operator.writes)],
        };
        let captured = Unit {
            statement: None,
            reads: self.holders.touches(&reads),
            writes: self.holders.touches(&writes),
        };
        let formulas = match (&trace.accesses[at], family(operator)) {
            (Err(_), _) => Err(None),
            (_, None) => {
                let is_elementwise = |&it: &u32| {
                    node_name(&trace.graph[NodeId(it)].kind).contains("elementwise_kernel")
                };
                let is_expected = operator.is_builtin
                    && !operator.is_random
                    && operator.nodes.iter().all(is_elementwise);
                Err(is_expected.then_some(Refusal::NoFormula))
            }
            (_, Some(Family::Convolution)) => self.opened(operator, &captured).ok_or(None),
            (_, Some(family)) => match parts(trace, operator) {
                Some(parts) => self.replaced(operator, &parts, &captured).map_err(Some),
                // Nobody expects a large product to be replaced.
                None => Err((family != Family::Product).then_some(Refusal::Arguments)),
            },
        };
        Lowered { captured, formulas }
    }

    fn recipe(&self, part: &Part, scratch: u64) -> Result<Recipe, Refusal> {
        let formula = self
            .matches
            .get(&part.sample)
            .copied()
            .flatten()
            .ok_or(Refusal::NotMatched)?;
        let variants = Variants::of(&part.call, part.sample.nodes());
        variants
            .and_then(|it| it.get(formula, scratch))
            .ok_or(Refusal::Aliased)
    }

    /// Whether the operator has allocated it.
    fn is_own(&self, operator: &Operator, id: ValueId) -> bool {
        self.new_values.contains(&id)
            && self.trace.values[id].allocated >= Some(operator.times.start)
    }

    fn replaced(
        &mut self,
        operator: &Operator,
        parts: &[Part],
        captured: &Unit,
    ) -> Result<Formulas, Refusal> {
        let (mut statements, mut end) = (Vec::new(), self.scratch);
        for (at, part) in parts.iter().enumerate() {
            let recipe = self.recipe(part, end)?;
            statements.extend(recipe.statements.into_iter().map(|it| (at, it)));
            end = recipe.end;
        }
        if end > Launch::SCRATCH + SCRATCH_BYTES {
            return match std::mem::replace(&mut self.scratch, Launch::SCRATCH) {
                Launch::SCRATCH => Err(Refusal::Arguments),
                _ => self.replaced(operator, parts, captured),
            };
        }
        self.scratch = end;
        let units = are_apart(&statements).then(|| {
            statements
                .into_iter()
                .map(|it| self.holders.unit(it.1))
                .collect()
        });
        let mut units: Vec<Unit> = units.flatten().ok_or(Refusal::Aliased)?;
        if !parts.iter().any(|it| it.sample.nodes().keeps_statistics) {
            return Ok(Formulas {
                kept_nodes: 0..0,
                units,
            });
        }
        let out = &units[0].writes[0];
        let was_scratch = |id: ValueId| {
            Some(id) != out.value && View::from(self.trace.values[id].block).overlaps(&out.view)
        };
        if self
            .new_values
            .clone()
            .any(|id| self.is_own(operator, id) && was_scratch(id))
        {
            return Err(Refusal::Aliased);
        }
        let mut kept = captured.clone();
        kept.writes.retain(|it| it.value != out.value);
        units.insert(0, kept);
        Ok(Formulas {
            kept_nodes: 0..operator.nodes.len() - 1,
            units,
        })
    }

    /// A convolution, with the transpositions that it begins and ends with as statements.
    fn opened(&self, operator: &Operator, captured: &Unit) -> Option<Formulas> {
        let (trace, parts) = (self.trace, parts(self.trace, operator)?);
        let unit = |node: &u32, is_inward: bool| {
            let part = parts.iter().find(|it| it.node == *node)?;
            let unit = self
                .holders
                .unit(self.recipe(part, 0).ok()?.statements.pop()?)?;
            let twin = if is_inward {
                unit.writes[0].value?
            } else {
                unit.reads[0].value?
            };
            let is_freed = trace.values[twin]
                .freed
                .is_some_and(|it| it < operator.times.end);
            (self.is_own(operator, twin) && is_freed).then_some(unit)
        };
        let before = Vec::from_iter(operator.nodes.iter().map_while(|it| unit(it, true)));
        let after = unit(operator.nodes.last()?, false);
        let kept_nodes = before.len()..operator.nodes.len() - usize::from(after.is_some());
        (!kept_nodes.is_empty() && kept_nodes.len() < operator.nodes.len()).then_some(())?;

        let is_used = |span: Region| {
            operator.nodes[kept_nodes.clone()].iter().any(|&node| {
                let mut is_used = trace.args[node as usize]
                    .words
                    .iter()
                    .any(|it| span.span().contains(it));
                let kind = &trace.graph[NodeId(node)].kind;
                kind.each_access(|it| is_used |= it.region.overlaps(&span));
                is_used || matches!(kind, Kind::Kernel(it) if it.is_pytorchs())
            })
        };
        let is_left_to = |touch: &Touch, other: &Touch| {
            touch.view.span() == other.view.span() && !touch.view.span().is_some_and(is_used)
        };
        let mut kept = captured.clone();
        kept.reads
            .retain(|it| !before.iter().any(|unit| is_left_to(it, &unit.reads[0])));
        kept.writes
            .retain(|it| !after.iter().any(|unit| is_left_to(it, &unit.writes[0])));
        Some(Formulas {
            kept_nodes,
            units: before.into_iter().chain([kept]).chain(after).collect(),
        })
    }
}

/// Whether no part touches what another writes.
fn are_apart(statements: &[(usize, Statement)]) -> bool {
    let mut written = RangeMap::new();
    // PyTorch's kernel takes the tensors of a list in no order.
    for (at, span) in statements
        .iter()
        .filter_map(|it| Some((it.0, it.1.written().view.span()?.span())))
    {
        if written.overlapping(&span).any(|it| *it.1 != at) {
            return false;
        }
        written.insert(span, at);
    }
    statements.iter().all(|(at, statement)| {
        let mut spans = statement.operands().filter_map(|it| it.1.view.span());
        spans.all(|span| written.overlapping(span.span()).all(|it| it.1 == at))
    })
}

impl Unit {
    /// A statement whose operands nothing else writes.
    pub(super) fn alone(statement: Statement) -> Option<Self> {
        Holders::default().unit(statement)
    }
}

/// The value that has had each byte last. A program may still reach a freed one through an alias.
#[derive(Default)]
struct Holders(RangeMap<u64, ValueId>);

impl Holders {
    fn touches(&self, regions: &[Region]) -> Vec<Touch> {
        let mut touches = Vec::new();
        for span in regions.iter().map(Region::span) {
            let held = self
                .0
                .overlapping(&span)
                .map(|(it, &id)| (it.start.max(span.start)..it.end.min(span.end), Some(id)));
            for (part, value) in held.chain(self.0.gaps(&span).map(|it| (it, None))) {
                let region = Region::linear(part.start, part.end - part.start);
                touches.extend(region.map(|it| Touch {
                    view: it.into(),
                    value,
                }));
            }
        }
        touches
    }

    /// `None` if one of its tensors lies in several values.
    fn unit(&self, statement: Statement) -> Option<Unit> {
        let touch = |view: &View| match &self.touches(&[view.span()?])[..] {
            [only] => Some(Touch {
                view: view.clone(),
                value: only.value,
            }),
            _ => None,
        };
        Some(Unit {
            reads: statement
                .operands()
                .map(|it| touch(&it.1.view))
                .collect::<Option<_>>()?,
            writes: vec![touch(&statement.written().view)?],
            statement: Some(statement),
        })
    }
}
