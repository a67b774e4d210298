//! The fields in a node's label, found by name so that their order and neighbours may change.

use super::syntax::quote;

/// A Graphviz record, without its nesting: each group is the cells between two braces.
///
/// The driver writes a field either as a pair, `{x | 16}`, or as a column of a table,
/// `{pitch | ptr} | {0 | 0x7F00}`. A field that has a source and a destination appears twice.
pub(super) struct Record<'a> {
    groups: Vec<Vec<&'a str>>,
}

impl<'a> Record<'a> {
    pub fn new(label: &'a str) -> Self {
        let (mut groups, mut group) = (Vec::new(), Vec::new());
        let (mut start, mut escaped) = (0, false);
        for (at, byte) in label.bytes().enumerate() {
            if !escaped && matches!(byte, b'{' | b'|' | b'}') {
                group.extend(Some(label[start..at].trim()).filter(|cell| !cell.is_empty()));
                if byte != b'|' && !group.is_empty() {
                    groups.push(std::mem::take(&mut group));
                }
                start = at + 1;
            }
            escaped = byte == b'\\' && !escaped;
        }
        Self { groups }
    }

    pub fn cells(&self) -> impl Iterator<Item = &'a str> {
        self.groups.iter().flatten().copied()
    }

    /// What follows `name` in each group that starts with it.
    pub fn rows(&self, name: &str) -> impl Iterator<Item = &[&'a str]> {
        let named = self.groups.iter().filter(move |group| group[0] == name);
        named.map(|group| &group[1..])
    }

    /// The value of the `nth` pair called `name`.
    pub fn pair(&self, name: &'static str, nth: usize) -> Field<'a> {
        let mut values = self.rows(name).filter_map(|row| row.first().copied());
        Field(name, values.nth(nth))
    }

    /// The value under the `nth` heading called `name`, in the table that has the heading `beside`.
    pub fn column(&self, beside: &str, name: &'static str, nth: usize) -> Field<'a> {
        let mut tables = self
            .groups
            .windows(2)
            .filter(|table| table[0].len() == table[1].len() && table[0].contains(&beside));
        let value = tables.next().and_then(|table| {
            let columns = table[0].iter().zip(&table[1]);
            columns.filter(|column| *column.0 == name).nth(nth)
        });
        Field(name, value.map(|column| *column.1))
    }
}

/// A field's name, and its text if the label has it.
#[derive(Clone, Copy)]
pub(super) struct Field<'a>(pub &'static str, pub Option<&'a str>);

impl<'a> Field<'a> {
    pub fn text(self) -> Result<&'a str, String> {
        self.1.ok_or_else(|| format!("{} is missing", self.0))
    }

    pub fn number(self) -> Result<u64, String> {
        let text = self.text()?;
        match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => text.parse(),
        }
        .map_err(|_| format!("{} is {}, not a number of 64 bits", self.0, quote(text)))
    }
}
