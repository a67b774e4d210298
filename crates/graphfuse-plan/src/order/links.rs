//! Adjacency lists in two flat arrays.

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
        Self { starts, values }
    }

    #[inline]
    pub fn of(&self, key: u32) -> &[u32] {
        &self.values[self.starts[key as usize] as usize..self.starts[key as usize + 1] as usize]
    }
}
