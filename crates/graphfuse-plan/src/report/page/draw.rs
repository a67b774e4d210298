//! One plan as rows of HTML, with its edges beside them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::{self, Write};

use super::escaped;
use super::fold::{Row, Shape, fold};
use super::gutters::{Gutter, gutters};
use crate::graph::{Condition, Kind, NodePath};
use crate::report::side::{Fate, Mark, Side, in_order};
use crate::report::words::{self, symbol};
use crate::{NodeId, Plan};

/// What one side of a page holds at most. A browser takes seconds to lay out more.
const MAX_ROWS: usize = 3_000;
const MAX_MEMBERS: usize = 10_000;
const MAX_MEMBERS_IN_ROW: usize = 2_500;
const MAX_NAMES: usize = 12;

pub(super) struct Drawing<'a> {
    out: &'a mut String,
    side: &'a Side,
    place: &'a dyn Fn(u64) -> String,
    symbols: HashMap<&'a str, String>,
    within: Vec<(NodeId, u32)>,
    rows_left: usize,
    members_left: usize,
}

impl<'a> Drawing<'a> {
    pub fn draw(
        out: &'a mut String,
        side: &'a Side,
        place: &'a dyn Fn(u64) -> String,
    ) -> fmt::Result {
        let mut drawing = Self {
            out,
            side,
            place,
            symbols: HashMap::new(),
            within: Vec::new(),
            rows_left: MAX_ROWS,
            members_left: MAX_MEMBERS,
        };
        drawing.plan(&side.plan, None)
    }

    fn path(&self, node: NodeId) -> NodePath {
        let within = self.within.clone();
        NodePath { within, node }
    }

    fn mark(&self, node: NodeId) -> Mark {
        self.side.mark(&self.path(node))
    }

    fn number(&self, node: NodeId) -> String {
        let number = self.side.number(&self.path(node));
        number.map_or("new".into(), |id| id.0.to_string())
    }

    fn plan(&mut self, plan: &'a Plan, caption: Option<&str>) -> fmt::Result {
        let class = |id| {
            let (node, mark) = (&plan[id], self.mark(id));
            let alone = matches!(node.kind, Kind::Child(_) | Kind::Conditional(_));
            (!alone).then(|| (node.kind.name(), mark))
        };
        let classes: Vec<_> = plan.ids().map(class).collect();
        let rows = fold(plan, &in_order(plan), |id| classes[id.index()]);
        let shown = rows.len().min(self.rows_left);
        self.rows_left -= shown;
        let (gutters, width) = gutters(&rows, shown);

        self.out.push_str(r#"<div class="gf-graph">"#);
        if let Some(caption) = caption {
            write!(self.out, "<small>{caption}</small>")?;
        }
        if rows.is_empty() {
            self.out.push_str(r#"<p class="gf-soft">No nodes.</p>"#);
        }
        for (
            row,
            Gutter {
                lines,
                dot,
                undrawn,
            },
        ) in rows.iter().zip(gutters)
        {
            let kind = plan[row.nodes[0]].kind.name();
            let radius = if row.nodes.len() == 1 { 4 } else { 5 };
            write!(
                self.out,
                r#"<div class="gf-row" style="padding-left:{width}px"><svg width="{width}" aria-hidden="true">{lines}<circle class="gf-kind gf-{kind}" cx="{}" cy="{}" r="{radius}"/></svg>"#,
                dot.0, dot.1
            )?;
            self.row(plan, row)?;
            if !undrawn.is_empty() {
                let last = |&row: &usize| self.number(rows[row].nodes[rows[row].nodes.len() - 1]);
                let list = words::listed(undrawn.iter().map(last), undrawn.len());
                write!(
                    self.out,
                    r#"<small class="gf-waits">↳ after {list}</small>"#
                )?;
            }
            self.out.push_str("</div>\n");
        }
        self.left_out(
            rows[shown..].iter().map(|row| row.nodes.len()).sum(),
            "node",
        )?;
        self.out.write_str("</div>")
    }

    fn row(&mut self, plan: &'a Plan, row: &Row) -> fmt::Result {
        if let [id] = row.nodes[..] {
            return self.node(plan, id);
        }
        self.out.push_str(r#"<details><summary class="gf-line">"#);
        let first = self.number(row.nodes[0]);
        write!(
            self.out,
            r#"<span class="gf-id">{first}</span><span class="gf-chips">"#
        )?;
        match row.shape {
            Shape::Run => {}
            Shape::Repeats(times) => write!(self.out, "<b>{} ×</b> ", words::grouped(times))?,
            Shape::Branches(count) => {
                write!(self.out, "<b>{}</b> ", words::counted(count, "branch"))?;
            }
        }
        for &(id, count) in &row.runs {
            let kind = &plan[id].kind;
            self.chip(
                kind,
                self.mark(id),
                &words::counted(count, words::noun(kind.name())),
            )?;
            self.out.push(' ');
        }
        let bytes = row
            .nodes
            .iter()
            .map(|&id| words::bytes_written(&plan[id].kind));
        let text = match bytes.fold(0, u64::saturating_add) {
            0 if row.runs.len() == 1 => self.kernel_names(plan, &row.nodes),
            0 => String::new(),
            bytes => words::bytes(bytes),
        };
        let text = escaped(&text);
        write!(
            self.out,
            r#"</span><span class="gf-text"><i>{text}</i></span></summary>"#
        )?;

        self.out.push_str(r#"<div class="gf-members">"#);
        let shown = self.take_members(row.nodes.len());
        for &id in &row.nodes[..shown] {
            self.line("div", plan, id)?;
        }
        self.left_out(row.nodes.len() - shown, "node")?;
        self.out.write_str("</div></details>")
    }

    /// A node in a row of its own, with its bodies or its entries below it.
    fn node(&mut self, plan: &'a Plan, id: NodeId) -> fmt::Result {
        let kind = &plan[id].kind;
        if let Kind::Batch(batch) = kind {
            self.out.push_str("<details>");
            self.line("summary", plan, id)?;
            self.out.push_str(r#"<div class="gf-members">"#);
            let shown = self.take_members(batch.ops.len());
            for op in &batch.ops[..shown] {
                let text = words::op(op, self.place);
                let text = escaped(&text);
                write!(
                    self.out,
                    r#"<div class="gf-line"><span class="gf-text">{text}</span></div>"#
                )?;
            }
            self.left_out(batch.ops.len() - shown, "entry")?;
            return self.out.write_str("</div></details>");
        }
        if kind.bodies().is_empty() {
            return self.line("div", plan, id);
        }
        self.out.push_str("<details open>");
        self.line("summary", plan, id)?;
        for (index, body) in (0..).zip(kind.bodies()) {
            let caption = match kind {
                Kind::Conditional(node) => match (node.condition, index) {
                    (Condition::If, 0) => Some("then".to_owned()),
                    (Condition::If, _) => Some("else".to_owned()),
                    (Condition::Switch, _) => Some(format!("case {index}")),
                    (Condition::While, _) => None,
                },
                _ => None,
            };
            self.within.push((id, index));
            self.plan(body, caption.as_deref())?;
            self.within.pop();
        }
        self.out.write_str("</details>")
    }

    fn line(&mut self, tag: &str, plan: &'a Plan, id: NodeId) -> fmt::Result {
        let (node, number) = (&plan[id], self.number(id));
        write!(
            self.out,
            r#"<{tag} class="gf-line"><span class="gf-id">{number}</span>"#
        )?;
        self.chip(&node.kind, self.mark(id), words::noun(node.kind.name()))?;

        let symbol = self.symbol(&node.kind).to_owned();
        let (function, arguments) = symbol.split_at(symbol.find('<').unwrap_or(symbol.len()));
        let name = words::printable(node.name.as_deref().unwrap_or_default(), 240);
        let space = if name.is_empty() || function.is_empty() {
            ""
        } else {
            " "
        };
        let strong = escaped(&format!("{name}{space}{function}")).into_owned();
        let disabled = if node.enabled { "" } else { " (disabled)" };
        let detail = words::detail(&node.kind, self.place);
        let soft = escaped(&format!("{arguments}{disabled} {detail}")).into_owned();
        write!(
            self.out,
            r#"<span class="gf-text" title="{strong}{soft}">{strong}<i>{soft}</i></span></{tag}>"#
        )
    }

    fn chip(&mut self, kind: &Kind, mark: Mark, text: &str) -> fmt::Result {
        let fate = match mark.fate {
            Fate::Kept => "",
            Fate::Rewritten => " gf-changed",
            Fate::Dropped => " gf-gone",
        };
        let (kind, ring) = (kind.name(), if mark.warned { " gf-warned" } else { "" });
        write!(
            self.out,
            r#"<span class="gf-chip gf-kind gf-{kind}{fate}{ring}">{text}</span>"#
        )
    }

    fn symbol(&mut self, kind: &'a Kind) -> &str {
        let Kind::Kernel(kernel) = kind else {
            return "";
        };
        let known = self.symbols.entry(&kernel.name);
        known.or_insert_with(|| symbol::readable(&kernel.name))
    }

    /// The most frequent functions in a run: `gemm ×12, softmax`.
    fn kernel_names(&mut self, plan: &'a Plan, nodes: &[NodeId]) -> String {
        let mut counts = HashMap::new();
        for (place, &id) in nodes.iter().enumerate() {
            let function = self.symbol(&plan[id].kind).split('<').next();
            if let Some(function) = function.filter(|name| !name.is_empty()) {
                counts.entry(function.to_owned()).or_insert((0, place)).0 += 1;
            }
        }
        let mut counts = Vec::from_iter(counts);
        counts.sort_unstable_by_key(|&(_, (count, place))| (Reverse(count), place));
        let names = counts
            .into_iter()
            .take(MAX_NAMES)
            .map(|(name, (count, _))| match count {
                1 => name,
                _ => format!("{name} ×{}", words::grouped(count)),
            });
        Vec::from_iter(names).join(", ")
    }

    fn take_members(&mut self, wanted: usize) -> usize {
        let taken = wanted.min(MAX_MEMBERS_IN_ROW).min(self.members_left);
        self.members_left -= taken;
        taken
    }

    fn left_out(&mut self, count: usize, noun: &str) -> fmt::Result {
        if count == 0 {
            return Ok(());
        }
        let rest = words::counted(count, noun);
        write!(
            self.out,
            r#"<p class="gf-soft">… and {rest} that the page has no room for.</p>"#
        )
    }
}
