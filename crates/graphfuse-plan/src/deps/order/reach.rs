//! Whether paths exist, asked for many pairs at once.

use super::Links;

/// The edges that sweeps may follow: a start, and more for each node and edge of the graph.
const ALLOWANCE: (usize, usize) = (1 << 22, 48);

/// For each of `asked`, whether a path of two edges or more joins it: `None` if the allowance ran
/// out first. Every pair leads from a lower number to a higher. `asked` is sorted, and `edges` is
/// sorted by either end and then the other.
pub(super) fn detours(
    count: usize,
    edges: &[(u32, u32)],
    asked: &[(u32, u32)],
) -> Vec<Option<bool>> {
    let forest = Forest::new(count, edges);
    let mut answers: Vec<_> = asked
        .iter()
        .map(|&(from, to)| forest.detour(from, to))
        .collect();
    let open: Vec<usize> = (0..asked.len())
        .filter(|&at| answers[at].is_none())
        .collect();
    if open.is_empty() {
        return answers;
    }

    let mut sweep = Sweep {
        after: Links::new(count, edges.iter().copied()),
        marks: vec![Marks::default(); count],
        pending: vec![0; count.div_ceil(64)],
        reached: Vec::new(),
        allowance: ALLOWANCE.0 + ALLOWANCE.1 * (count + edges.len()),
    };
    let by_source: Vec<_> = open.chunk_by(|&a, &b| asked[a].0 == asked[b].0).collect();
    for group in by_source.chunks(u128::BITS as usize) {
        let last = group.iter().map(|same| asked[same[same.len() - 1]].1).max();
        sweep.run(group.iter().map(|same| asked[same[0]].0), last.unwrap_or(0));
        for (bit, same) in group.iter().enumerate() {
            for &at in *same {
                answers[at] = Some(sweep.marks[asked[at].1 as usize].far >> bit & 1 == 1);
            }
        }
        if sweep.allowance == 0 {
            break;
        }
    }
    answers
}

/// The forest of longest paths, which settles most questions at a glance.
struct Forest {
    depth: Vec<u32>,
    /// A subtree's nodes are numbered from its root's `first`, and there are `size` of them.
    first: Vec<u32>,
    size: Vec<u32>,
}

impl Forest {
    fn new(count: usize, edges: &[(u32, u32)]) -> Self {
        // One more node stands above all the roots.
        let mut parent = vec![count; count];
        let mut depth = vec![0; count];
        for &(from, to) in edges {
            let (from, to) = (from as usize, to as usize);
            if depth[from] + 1 >= depth[to] {
                (depth[to], parent[to]) = (depth[from] + 1, from);
            }
        }
        let mut size = vec![1; count + 1];
        for node in (0..count).rev() {
            size[parent[node]] += size[node];
        }
        let (mut first, mut next) = (vec![0; count], vec![0; count + 1]);
        for node in 0..count {
            first[node] = next[parent[node]];
            next[parent[node]] += size[node];
            next[node] = first[node] + 1;
        }
        Self { depth, first, size }
    }

    fn detour(&self, from: u32, to: u32) -> Option<bool> {
        let (from, to) = (from as usize, to as usize);
        if self.depth[to] < self.depth[from] + 2 {
            return Some(false);
        }
        (self.first[to].wrapping_sub(self.first[from]) < self.size[from]).then_some(true)
    }
}

/// One bit for each source of a sweep.
#[derive(Clone, Copy, Default)]
struct Marks {
    /// Sources that reach the node by two edges or more.
    far: u128,
    /// Sources that reach it by any path.
    any: u128,
}

struct Sweep {
    after: Links,
    marks: Vec<Marks>,
    /// A bit for each node whose marks are yet to be passed on.
    pending: Vec<u64>,
    reached: Vec<u32>,
    allowance: usize,
}

impl Sweep {
    /// Marks all that `sources` reach, up to the node `last`.
    fn run(&mut self, sources: impl Iterator<Item = u32>, last: u32) {
        for node in self.reached.drain(..) {
            self.marks[node as usize] = Marks::default();
        }
        let mut first = last;
        for (bit, source) in sources.enumerate() {
            first = first.min(source);
            self.pass(
                source,
                Marks {
                    far: 0,
                    any: 1 << bit,
                },
                last,
            );
        }
        for word in first / 64..=last / 64 {
            while let bits @ 1.. = self.pending[word as usize] {
                self.pending[word as usize] = bits & (bits - 1);
                let node = 64 * word + bits.trailing_zeros();
                self.reached.push(node);
                let any = self.marks[node as usize].any;
                self.pass(node, Marks { far: any, any }, last);
            }
        }
    }

    fn pass(&mut self, node: u32, marks: Marks, last: u32) {
        for &next in self.after.of(node).iter().take_while(|&&next| next <= last) {
            self.marks[next as usize].far |= marks.far;
            self.marks[next as usize].any |= marks.any;
            self.pending[next as usize / 64] |= 1 << (next % 64);
            self.allowance = self.allowance.saturating_sub(1);
        }
    }
}
