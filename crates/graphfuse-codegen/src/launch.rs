//! Kernels that run rendered bodies side by side.

use std::fmt::Write;

/// What must come before the kernels in a program.
pub const PRELUDE: &str = include_str!("prelude.cuh");

/// One body's code, and the words of the kernel's argument that it reads.
#[derive(Clone, Debug, PartialEq)]
pub struct RenderedBody {
    pub(crate) code: String,
    pub(crate) words: Vec<u64>,
    /// The places of the words that are addresses in scratch memory.
    pub(crate) in_scratch: Vec<usize>,
    pub(crate) scratch_bytes: u64,
    pub(crate) shared_bytes: u32,
    pub(crate) threads: u64,
    /// The threads that a block must have.
    pub(crate) block: u32,
}

/// A kernel and how to launch it.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// All of its definition after its name. It waits for the kernel before it, where a GPU can.
    pub code: String,
    /// The blocks in its grid.
    pub blocks: u32,
    /// The threads in a block.
    pub threads: u32,
    /// A block's dynamic shared memory.
    pub shared_bytes: u32,
    /// How far it reaches into [scratch memory](Self::SCRATCH).
    pub scratch_bytes: u64,
    words: Vec<u64>,
    in_scratch: Vec<usize>,
}

impl Launch {
    /// What every kernel's symbol begins with.
    pub const NAME: &str = "graphfuse_generated";
    /// The most words that every driver takes as a kernel's argument.
    pub const MOST_WORDS: usize = 512;

    /// No memory lies this high. From here on, an address is one in the memory that a graph has for partial results.
    pub const SCRATCH: u64 = 1 << 60;
    /// What every GPU with dependent launch gives a block.
    pub const MOST_SHARED_BYTES: u64 = 99 << 10;

    /// Runs the bodies side by side. They must have one size of block.
    pub fn new(bodies: &[&RenderedBody]) -> Self {
        let (threads, mut cases) = (
            bodies[0].block,
            Vec::from_iter(bodies.iter().map(|it| &it.code)),
        );
        cases.sort_unstable();
        cases.dedup();
        // A body's head has its first block, its case, and the place of its words. One more ends the last.
        let (mut heads, mut words, mut blocks) = (Vec::new(), Vec::new(), 0);
        let (mut in_scratch, first) = (
            Vec::new(),
            if bodies.len() > 1 {
                bodies.len() + 1
            } else {
                0
            },
        );
        for body in bodies {
            in_scratch.extend(body.in_scratch.iter().map(|it| first + words.len() + it));
            let case = cases.binary_search(&&body.code).expect("it is one of them") as u64;
            heads.push(blocks | case << 32 | ((bodies.len() + 1 + words.len()) as u64) << 48);
            words.extend(&body.words);
            blocks += body.threads.div_ceil(threads.into());
        }
        let mut code = String::new();
        if let [only] = bodies {
            _ = writeln!(
                code,
                "const u64 *w = words.at;\nconst u32 block = blockIdx.x;\n{}",
                only.code
            );
        } else {
            words = [heads, vec![blocks], words].concat();
            code += "u32 at = 0;\nwhile ((u32)words.at[at + 1] <= blockIdx.x) at++;\nconst u64 head = words.at[at];\n";
            code += "const u64 *w = words.at + (head >> 48);\nconst u32 block = blockIdx.x - (u32)head;\nswitch ((u16)(head >> 32)) {\n";
            for (case, text) in cases.iter().enumerate() {
                _ = writeln!(code, "case {case}: {{\n{text}return;\n}}");
            }
            code += "}\n";
            words.resize(words.len().next_power_of_two(), 0);
        }
        let code = format!(
            "(const IN_PLACE Words<{}> words) {{\n{code}}}\n",
            words.len()
        );
        Self {
            code,
            blocks: blocks as u32,
            threads,
            shared_bytes: bodies.iter().map(|it| it.shared_bytes).fold(0, u32::max),
            scratch_bytes: bodies.iter().map(|it| it.scratch_bytes).fold(0, u64::max),
            words,
            in_scratch,
        }
    }

    /// Its one argument, where scratch memory begins at this address.
    pub fn argument(&self, scratch: u64) -> Vec<u64> {
        let mut words = self.words.clone();
        self.in_scratch
            .iter()
            .for_each(|&at| words[at] = words[at] - Self::SCRATCH + scratch);
        words
    }

    /// Its kernel's whole definition.
    pub fn definition(&self, symbol: &str) -> String {
        format!(
            "extern \"C\" __global__ void __launch_bounds__({}) {symbol}{}",
            self.threads, self.code
        )
    }
}
