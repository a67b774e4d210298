//! A profile as bars along time, one line for each branch.

use std::fmt::{self, Write};

use super::escaped;
use crate::profile::Profile;
use crate::report::words;

/// A browser takes seconds to draw more. The shortest are left out.
const MAX_BARS: usize = 4_000;
const MAX_BRANCHES: u32 = 32;
const LINE: u32 = 14;

pub(super) fn timelines(out: &mut String, profile: &Profile) -> fmt::Result {
    let sides = match profile.before() {
        Some(before) => vec![("Before", before), ("After", profile)],
        None => vec![("Graph", profile)],
    };
    let ends = sides
        .iter()
        .flat_map(|it| it.1.nodes())
        .map(|it| it.start_us + it.time_us);
    let span = ends
        .chain(sides.iter().map(|it| it.1.launch_us))
        .fold(1e-3, f64::max);
    out.push_str(r#"<h2>Timeline <small>measured; the critical path is the darker line</small></h2><div class="gf-strips gf-timelines">"#);
    for (name, profile) in sides {
        let mut bars = Vec::from_iter(profile.nodes().iter().filter(|it| it.branch < MAX_BRANCHES));
        bars.sort_by(|a, b| b.time_us.total_cmp(&a.time_us));
        bars.truncate(MAX_BARS);
        let height = LINE * (1 + bars.iter().map(|it| it.branch).max().unwrap_or(0));
        let [launch, gaps] = [profile.launch_us, profile.gaps_us()].map(words::micros);
        write!(
            out,
            r#"<small><b>{name}</b> {launch}<br>{gaps} in gaps</small><svg style="height:{height}px" role="img" aria-label="{name}: {launch}">"#
        )?;
        for it in bars {
            let [x, width] = [it.start_us, it.time_us].map(|micros| 100.0 * micros / span);
            let title = format!("{} {} {}", words::micros(it.time_us), it.name, it.line);
            let (class, y) = (
                if it.branch == 0 {
                    "gf-critical"
                } else {
                    "gf-aside"
                },
                LINE * it.branch + 1,
            );
            let title = words::printable(&title, 300);
            write!(
                out,
                r#"<rect class="{class}" x="{x:.3}%" y="{y}" width="{width:.3}%" height="{}"><title>{}</title></rect>"#,
                LINE - 2,
                escaped(&title)
            )?;
        }
        out.push_str("</svg>");
    }
    out.write_str("</div>\n")
}
