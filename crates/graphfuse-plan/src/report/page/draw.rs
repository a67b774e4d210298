//! One plan as rows of HTML, with its edges beside them.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fmt::{self, Write};

use super::escaped;
use super::fold::{Row, Shape};
use super::gutters::{Gutter, gutters};
use super::outline::{Outline, Part, outline};
use crate::graph::{Condition, Kind, Node, NodePath};
use crate::order::Links;
use crate::report::side::{Fate, Mark, Side, in_order};
use crate::report::words::{self, symbol};
use crate::{NodeId, Plan};

/// What one side of a page holds at most. A browser takes seconds to lay out more.
const MAX_ROWS: usize = 3_000;
const MAX_MEMBERS: usize = 10_000;
const MAX_MEMBERS_IN_ROW: usize = 2_500;
const MAX_BRANCHES: usize = 256;
const MAX_NAMES: usize = 4;

pub(super) struct Drawing<'a> {
    pub out: String,
    side: &'a Side,
    place: &'a dyn Fn(u64) -> String,
    symbols: HashMap<&'a str, String>,
    within: Vec<(NodeId, u32)>,
    rows_left: usize,
    members_left: usize,
    /// What their anchors start with, and the nodes that are to get one and have yet to.
    anchors: (&'a str, HashSet<NodePath>),
}

/// One plan, and what every part of its drawing needs.
struct Level<'a> {
    plan: &'a Plan,
    waits: Links,
    /// Equal for nodes that run the same thing.
    kernels: Vec<u32>,
}

impl<'a> Drawing<'a> {
    pub fn new(
        side: &'a Side,
        place: &'a dyn Fn(u64) -> String,
        anchors: (&'a str, HashSet<NodePath>),
    ) -> Self {
        Self {
            out: String::new(),
            side,
            place,
            symbols: HashMap::new(),
            within: Vec::new(),
            rows_left: MAX_ROWS,
            members_left: MAX_MEMBERS,
            anchors,
        }
    }

    pub fn graph(&mut self) -> fmt::Result {
        self.plan(&self.side.plan, None)
    }

    /// One node on a line, after [`graph`](Self::graph). Its number leads to its place there, if it has one.
    pub fn mention(&mut self, path: &NodePath) -> fmt::Result {
        let (root, address) = (&self.side.plan, words::address(&self.side.plan, path));
        let number = match self.anchors.1.contains(path) {
            true => address,
            false => format!(r##"<a href="#{}{address}">{address}</a>"##, self.anchors.0),
        };
        write!(
            self.out,
            r#"<div class="gf-line"><span class="gf-id">{number}</span>"#
        )?;
        self.describe(
            root.get(path).expect("notes name nodes of this plan"),
            self.side.mark(path),
        )?;
        self.out.write_str("</div>")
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
        let mut known = HashMap::new();
        let kernel = |node: &'a Node| {
            let name = match &node.kind {
                Kind::Kernel(it) => &*it.name,
                other => other.name(),
            };
            let next = known.len() as u32;
            *known.entry(name).or_insert(next)
        };
        let kernels = plan.nodes.iter().map(kernel).collect();
        let level = Level {
            plan,
            waits: Links::before(plan.nodes.len(), &plan.edges),
            kernels,
        };
        // A schedule interleaves the layers, which still stand apart in the order that they were given in.
        let mut nodes = in_order(plan);
        if self.side.numbers.is_some() {
            let mut last = NodeId(0);
            let mut number = |&id: &NodeId| {
                last = self.side.number(&self.path(id)).unwrap_or(last);
                (last, id)
            };
            let mut numbered = Vec::from_iter(nodes.iter().map(&mut number));
            numbered.sort_by_key(|it| it.0);
            nodes = numbered.into_iter().map(|it| it.1).collect();
        }
        self.nodes(&level, &nodes, caption)
    }

    fn nodes(&mut self, level: &Level<'a>, nodes: &[NodeId], caption: Option<&str>) -> fmt::Result {
        let plan = level.plan;
        let class = |id: NodeId| {
            let alone = matches!(plan[id].kind, Kind::Child(_) | Kind::Conditional(_));
            (!alone).then(|| (plan[id].kind.name(), self.mark(id)))
        };
        let Outline { rows, parts } =
            outline(nodes, &level.waits, |id| level.kernels[id.index()], class);
        let shown = rows.len().min(self.rows_left);
        self.rows_left -= shown;
        let (gutters, width) = gutters(&rows, shown);
        let members = |row: &Row| {
            Vec::from_iter(
                row.nodes
                    .iter()
                    .flat_map(|it| &parts[it.index()].nodes)
                    .copied(),
            )
        };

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
                dot: (x, y),
                undrawn,
            },
        ) in rows.iter().zip(gutters)
        {
            let nodes = members(row);
            let (kind, radius) = (
                plan[nodes[0]].kind.name(),
                if nodes.len() == 1 { 4 } else { 5 },
            );
            write!(
                self.out,
                r#"<div class="gf-row" style="padding-left:{width}px"><svg width="{width}" aria-hidden="true">{lines}<circle class="gf-kind gf-{kind}" cx="{x}" cy="{y}" r="{radius}"/></svg>"#,
            )?;
            match &parts[row.nodes[0].index()] {
                part if part.times > 1 => self.layers(level, part)?,
                _ => self.row(plan, row, &nodes, &|it| parts[it.index()].nodes[0])?,
            }
            let last_parts = undrawn.iter().filter_map(|&row| rows[row].nodes.last());
            let last = last_parts.filter_map(|it| parts[it.index()].nodes.last());
            let unseen = Vec::from_iter(
                last.chain(row.nodes.iter().flat_map(|it| &parts[it.index()].later)),
            );
            if !unseen.is_empty() {
                let list = words::listed(unseen.iter().map(|&&id| self.number(id)), unseen.len());
                write!(
                    self.out,
                    r#"<small class="gf-waits">↳ after {list}</small>"#
                )?;
            }
            self.out.push_str("</div>\n");
        }
        self.left_out(
            rows[shown..].iter().map(|row| members(row).len()).sum(),
            "node",
        )?;
        self.out.write_str("</div>")
    }

    /// The first of them is drawn with its edges, and the others are listed.
    fn layers(&mut self, level: &Level<'a>, Part { nodes, times, .. }: &Part) -> fmt::Result {
        let (first, rest) = nodes.split_at(nodes.len() / times);
        let marks = Vec::from_iter(nodes.iter().map(|&id| self.mark(id)));
        let mark = Mark {
            warned: marks.iter().any(|it| it.warned),
            ..Mark::default()
        };
        let (number, count) = (self.number(first[0]), words::grouped(*times));
        write!(
            self.out,
            r#"<details class="gf-layers"><summary class="gf-line"><span class="gf-id">{number}</span><span class="gf-chips"><b>{count} ×</b> "#
        )?;
        self.chip(
            &level.plan[first[0]].kind,
            mark,
            &words::counted(first.len(), "node"),
        )?;
        let names = self.kernel_names(level.plan, first);
        write!(
            self.out,
            r#"</span><span class="gf-text"><i>{}</i></span></summary>"#,
            escaped(&names)
        )?;
        self.nodes(level, first, None)?;
        write!(
            self.out,
            r#"<details><summary class="gf-line"><span class="gf-soft">and {} of the same kernels</span></summary>"#,
            words::counted(times - 1, "repeat")
        )?;
        self.members(level.plan, rest)?;
        self.out.write_str("</details></details>")
    }

    fn members(&mut self, plan: &'a Plan, nodes: &[NodeId]) -> fmt::Result {
        self.out.push_str(r#"<div class="gf-members">"#);
        let shown = self.take_members(nodes.len());
        nodes[..shown]
            .iter()
            .try_for_each(|&id| self.line("div", plan, id))?;
        self.left_out(nodes.len() - shown, "node")?;
        self.out.write_str("</div>")
    }

    /// `nodes` are the plan's for the row's, as `node` gives them.
    fn row(
        &mut self,
        plan: &'a Plan,
        row: &Row,
        nodes: &[NodeId],
        node: &dyn Fn(NodeId) -> NodeId,
    ) -> fmt::Result {
        if let [id] = *nodes {
            return self.node(plan, id);
        }
        self.out.push_str(r#"<details><summary class="gf-line">"#);
        let first = self.number(nodes[0]);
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
        for (id, count) in row.runs.iter().map(|&(id, count)| (node(id), count)) {
            let kind = &plan[id].kind;
            self.chip(
                kind,
                self.mark(id),
                &words::counted(count, words::noun(kind.name())),
            )?;
            self.out.push(' ');
        }
        let bytes = nodes.iter().map(|&id| words::bytes_written(&plan[id].kind));
        let text = match bytes.fold(0, u64::saturating_add) {
            0 if row.runs.len() == 1 => self.kernel_names(plan, nodes),
            0 => String::new(),
            bytes => words::bytes(bytes),
        };
        let text = escaped(&text);
        write!(
            self.out,
            r#"</span><span class="gf-text"><i>{text}</i></span></summary>"#
        )?;

        if row.branches.is_empty() {
            self.members(plan, nodes)?;
            return self.out.write_str("</details>");
        }
        self.out.push_str(r#"<div class="gf-branches">"#);
        let mut rest = nodes;
        for (number, &length) in (1..).zip(&row.branches).take(MAX_BRANCHES) {
            write!(self.out, "<div><small>branch {number}</small>")?;
            self.members(plan, rest.split_off(..length).unwrap_or_default())?;
            self.out.push_str("</div>");
        }
        self.left_out(rest.len(), "node")?;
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
        let (path, number) = (self.path(id), self.number(id));
        write!(self.out, r#"<{tag} class="gf-line""#)?;
        if self.anchors.1.remove(&path) {
            write!(
                self.out,
                r#" id="{}{}""#,
                self.anchors.0,
                words::address(&self.side.plan, &path)
            )?;
        }
        write!(self.out, r#"><span class="gf-id">{number}</span>"#)?;
        self.describe(&plan[id], self.side.mark(&path))?;
        write!(self.out, "</{tag}>")
    }

    fn describe(&mut self, node: &'a Node, mark: Mark) -> fmt::Result {
        self.chip(&node.kind, mark, words::noun(node.kind.name()))?;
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
            r#"<span class="gf-text">{strong}<i>{soft}</i></span>"#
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
        let others = counts.len().saturating_sub(MAX_NAMES);
        let names = counts
            .into_iter()
            .take(MAX_NAMES)
            .map(|(name, (count, _))| match count {
                1 => name,
                _ => format!("{name} ×{}", words::grouped(count)),
            });
        let names = Vec::from_iter(names).join(", ");
        match others {
            0 => names,
            _ => format!("{names} and {others} more"),
        }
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
