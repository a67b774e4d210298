//! The report as HTML. It has no script and loads nothing, so it opens anywhere, offline too.

mod draw;
mod fold;
mod gutters;

use std::fmt::{self, Write};

use html_escape::encode_double_quoted_attribute as escaped;

use super::side::{Side, in_order};
use super::summary::Section;
use super::{Report, note, words};
use crate::Plan;
use draw::Drawing;

const STYLE: &str = include_str!("style.css");
const PAGE_STYLE: &str = "html { color-scheme: light dark; } \
    body { max-width: 1400px; margin: 0 auto; padding: 28px 24px 60px; }";
/// The most bars in the strip that shows a whole graph.
const STRIP_BARS: usize = 1_000;

pub(super) fn page(out: &mut String, report: &Report, title: &str) -> fmt::Result {
    framed(out, title, |out| body(out, report))
}

pub(super) fn from_fragment(out: &mut String, fragment: &str, title: &str) -> fmt::Result {
    let (_, body) = fragment.split_once("</style>\n").unwrap_or_default();
    framed(out, title, |out| {
        out.write_str(body.strip_suffix("</div>\n").unwrap_or(body))
    })
}

fn framed(
    out: &mut String,
    title: &str,
    body: impl FnOnce(&mut String) -> fmt::Result,
) -> fmt::Result {
    let title = words::printable(title, 240);
    let title = escaped(&title);
    write!(
        out,
        r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title} · graphfuse</title>
<style>{PAGE_STYLE}
{STYLE}</style></head>
<body><main class="graphfuse"><p class="gf-soft">graphfuse · {title}</p>
"#
    )?;
    body(out)?;
    out.write_str("</main></body></html>\n")
}

pub(super) fn fragment(out: &mut String, report: &Report) -> fmt::Result {
    // The last two classes keep a notebook from typesetting a name with dollar signs as mathematics.
    let classes = "graphfuse gf-fragment tex2jax_ignore mathjax_ignore";
    writeln!(out, r#"<div class="{classes}"><style>{STYLE}</style>"#)?;
    body(out, report)?;
    out.write_str("</div>\n")
}

fn body(out: &mut String, report: &Report) -> fmt::Result {
    let (headline, reason) = report.headline();
    writeln!(
        out,
        "<h1>{}</h1><p>{}</p>",
        escaped(&headline),
        escaped(&reason)
    )?;
    out.push_str(r#"<dl class="gf-figures">"#);
    for (name, value) in report.figures() {
        write!(out, "<div><dt>{name}</dt><dd>{value}</dd></div>")?;
    }
    out.push_str("</dl>\n");

    let sides = report.sides();
    let room = report.nodes().max(report.nodes_after());
    out.push_str(r#"<div class="gf-strips">"#);
    for (name, side) in &sides {
        write!(out, "<small>{name}</small>")?;
        strip(out, side, room)?;
    }
    out.push_str("</div>\n");

    for Section {
        key,
        heading,
        notes,
    } in report.sections()
    {
        write!(out, r#"<h2>{heading}</h2><ul class="gf-notes gf-{key}">"#)?;
        for (message, help) in note::abridged(notes) {
            write!(out, "<li>{}", escaped(&message))?;
            if let Some(help) = help {
                write!(out, "<small>{}</small>", escaped(help))?;
            }
            out.push_str("</li>");
        }
        out.push_str("</ul>\n");
    }

    out.push_str(r#"<div class="gf-sides">"#);
    for (name, side) in sides {
        write!(out, "<section><h2>{name} ")?;
        for (kind, count) in words::by_count(&side.totals.kinds) {
            let text = words::counted(count, words::noun(kind));
            write!(
                out,
                r#"<small class="gf-chip gf-kind gf-{kind}">{text}</small> "#
            )?;
        }
        out.push_str("</h2>");
        Drawing::draw(out, side, &|address| report.memory.place(address))?;
        out.push_str("</section>\n");
    }
    out.write_str(
        "</div><p class=\"gf-key gf-soft\">Order runs downwards along the lines. Click ▸ to unfold a row. \
        An outlined node is rewritten, one struck through is dropped, and a red ring marks a warning.</p>\n",
    )
}

/// Every node as a bar in the order of running, on a scale that has room for `room` nodes.
fn strip(out: &mut String, side: &Side, room: usize) -> fmt::Result {
    fn flatten(plan: &Plan, kinds: &mut Vec<&'static str>) {
        for id in in_order(plan) {
            kinds.push(plan[id].kind.name());
            for body in plan[id].kind.bodies() {
                flatten(body, kinds);
            }
        }
    }
    let mut kinds = Vec::new();
    flatten(&side.plan, &mut kinds);
    let per_bar = room.div_ceil(STRIP_BARS).max(1);
    // One fill among many kernels is what the reader is looking for.
    let notable = |kinds: &[&'static str]| {
        *kinds
            .iter()
            .find(|&&kind| kind != "kernel")
            .unwrap_or(&"kernel")
    };
    let bars: Vec<_> = kinds.chunks(per_bar).map(notable).collect();

    let width = room.div_ceil(per_bar).max(1);
    write!(
        out,
        r#"<svg viewBox="0 0 {width} 1" preserveAspectRatio="none" shape-rendering="crispEdges" aria-hidden="true">"#
    )?;
    let mut x = 0;
    for run in bars.chunk_by(|a, b| a == b) {
        let (kind, width) = (run[0], run.len());
        write!(
            out,
            r#"<rect class="gf-kind gf-{kind}" x="{x}" width="{width}" height="1"/>"#
        )?;
        x += width;
    }
    out.write_str("</svg>")
}
