//! Results, printed as they come or gathered for JSON.

use serde_json::Value;

use crate::{Failure, say};

pub struct Sheet {
    pub rows: Vec<Value>,
    quiet: bool,
    heading: String,
}

/// A column's key, its decimals and its value, if it has one in this row.
pub type Cell = (&'static str, usize, Option<f64>);

impl Sheet {
    pub fn new(quiet: bool) -> Self {
        Self {
            rows: Vec::new(),
            quiet,
            heading: String::new(),
        }
    }

    pub fn add(&mut self, name: &str, cells: &[Cell]) -> Result<(), Failure> {
        let mut row = serde_json::json!({ "name": name });
        let (mut heading, mut line) = (format!("\n{:26}", "name"), format!("{name:26}"));
        for &(key, decimals, value) in cells {
            row[key] = if decimals == 0 {
                value.map(|value| value.round() as u64).into()
            } else {
                value.into()
            };
            let width = key.len().max(8);
            heading += &format!(" {key:>width$}");
            line += &format!(
                " {:>width$}",
                value.map_or("-".into(), |value| format!("{value:.decimals$}"))
            );
        }
        self.rows.push(row);
        if self.quiet {
            return Ok(());
        }
        if heading != self.heading {
            say(&heading)?;
            self.heading = heading;
        }
        say(line)
    }

    /// Adds a remark to the last row.
    pub fn note(&mut self, text: String) -> Result<(), Failure> {
        if let Some(row) = self.rows.last_mut() {
            row["note"] = text.as_str().into();
        }
        match self.quiet {
            true => Ok(()),
            false => say(format_args!("\nnote: {text}")),
        }
    }
}
