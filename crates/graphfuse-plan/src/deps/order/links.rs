//! Adjacency lists in two flat arrays.

use crate::graph::Edge;

/// A list of numbers for each number below some count.
pub(crate) struct Links {
    starts: Vec<u32>,
    values: Vec<u32>,
}

impl Links {
    /// Files each pair's second number under its first, in the order given.
    pub fn new(count: usize, pairs: impl Iterator<Item = (u32, u32)> + Clone) -> Self {
        let mut starts = vec![0u32; count + 2];
        for (key, _) in pairs.clone() {
            starts[key as usize + 2] += 1;
        }
        for at in 2..starts.len() {
            starts[at] += starts[at - 1];
        }
        let mut values = vec![0; starts[count + 1] as usize];
        for (key, value) in pairs {
            let next = &mut starts[key as usize + 1];
            values[*next as usize] = value;
            *next += 1;
        }
        starts.pop();
        Self { starts, values }
    }

    /// For each node, those that its edges come from.
    pub fn before(count: usize, edges: &[Edge]) -> Self {
        Self::new(count, edges.iter().map(|edge| (edge.to.0, edge.from.0)))
    }

    /// For each node, those that its edges lead to.
    pub fn after(count: usize, edges: &[Edge]) -> Self {
        Self::new(count, edges.iter().map(|edge| (edge.from.0, edge.to.0)))
    }

    /// No lists yet, and room for `count` of them.
    pub fn with_capacity(count: usize) -> Self {
        let mut starts = Vec::with_capacity(count + 1);
        starts.push(0);
        let values = Vec::with_capacity(count);
        Self { starts, values }
    }

    /// Adds the next number's list.
    pub fn push(&mut self, list: impl IntoIterator<Item = u32>) {
        self.values.extend(list);
        self.starts.push(self.values.len() as u32);
    }

    #[inline]
    pub fn of(&self, key: u32) -> &[u32] {
        &self.values[self.starts[key as usize] as usize..self.starts[key as usize + 1] as usize]
    }
}
