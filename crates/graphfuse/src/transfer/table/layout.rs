//! What a table's entries mean: the host's statement of what `kernels/table.cu` does.

use std::ptr::with_exposed_provenance;

use bytemuck::{Pod, Zeroable};
use graphfuse_plan::rules::{self, Rule, Violation};
use graphfuse_plan::{Op, Region};

use crate::transfer::check;
use crate::{CUDA_MEMSET_NODE_PARAMS, CopyParams, Entry, Error, Result, Skipped, memory};

const LOGGED: usize = 64;

pub(crate) struct Layout {
    pub entries: u64,
    pub count: u64,
    pub capacity: usize,
    pub copies: bool,
    pub ordered: bool,
    pub writable: Areas,
    pub readable: Areas,
}

/// Each area's start, ascending, and the highest end so far.
pub(crate) struct Areas(pub Vec<[u64; 2]>);

/// A descriptor of either kind. A fill leaves the last word unused.
type Words = [u64; 6];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Log {
    pub skipped: u64,
    pub excess_count: u32,
    for_the_kernels: [u32; 3],
    records: [Record; LOGGED],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    index: u64,
    words: Words,
}

impl Areas {
    pub fn new(regions: impl Iterator<Item = Region>) -> Self {
        let mut areas: Vec<_> = regions
            .map(|region| [region.start(), region.end()])
            .collect();
        areas.sort_unstable();
        let mut reach = 0;
        for [_, end] in &mut areas {
            reach = reach.max(*end);
            *end = reach;
        }
        Self(areas)
    }

    fn check(&self, side: Region, field: &'static str, verb: &str) -> Result<()> {
        let (start, end) = (side.start(), side.end());
        let reach = self.0[..self.0.partition_point(|area| area[0] <= start)]
            .last()
            .map_or(0, |area| area[1]);
        if end <= reach {
            return Ok(());
        }
        let problem = match reach > start {
            true => format!(
                "is {start:#x}, and the entry ends {} bytes past that buffer",
                end - reach
            ),
            false => format!("is {start:#x}, which lies in no buffer that the table may {verb}"),
        };
        let help = format!(
            "mend the kernel that wrote the entry, or give the memory to TableBuilder::{verb}"
        );
        Err(Error::broken(Violation::new(
            Rule::Bounds,
            field,
            problem,
            help,
        )))
    }
}

impl Layout {
    fn check(&self, words: &Words) -> Result<Option<Op>> {
        let entry = match self.copies {
            true => Entry::from(bytemuck::cast::<_, CopyParams>(*words)),
            false => {
                Entry::from(bytemuck::cast_slice::<_, CUDA_MEMSET_NODE_PARAMS>(&words[..5])[0])
            }
        };
        let Some(op) = check::shape(&entry)? else {
            return Ok(None);
        };
        self.writable.check(op.dst(), "dst", "write")?;
        op.src()
            .map_or(Ok(()), |src| self.readable.check(src, "src", "read"))?;
        rules::check_apart(&op).map_err(Error::broken)?;
        Ok(Some(op))
    }

    /// # Safety
    /// All the table's memory must be live host memory that nothing else uses meanwhile.
    #[allow(unsafe_code)]
    pub unsafe fn run_on_cpu(&self, log: &mut Log) {
        // SAFETY: the count is the table's memory, and a buffer is aligned for its elements.
        let given = unsafe { with_exposed_provenance::<u32>(self.count as usize).read() };
        if given as usize > self.capacity {
            log.excess_count = log.excess_count.max(given);
        }
        let (entries, len) = (
            with_exposed_provenance::<u64>(self.entries as usize),
            5 + usize::from(self.copies),
        );
        for index in 0..self.capacity.min(given as usize) {
            let mut words = Words::default();
            // SAFETY: the index is below the capacity, so the entry lies in the table's memory.
            unsafe {
                entries
                    .add(index * len)
                    .copy_to_nonoverlapping(words.as_mut_ptr(), len)
            };
            match self.check(&words) {
                // SAFETY: the check found the op inside the table's memory, and apart from itself.
                Ok(op) => op.iter().for_each(|op| unsafe { memory::run_one(op) }),
                Err(_) => {
                    if let Some(record) = log.records.get_mut(log.skipped as usize) {
                        *record = Record {
                            index: index as u64,
                            words,
                        };
                    }
                    log.skipped += 1;
                }
            }
        }
    }

    pub fn explain(&self, mut log: Log) -> Skipped {
        let records = &mut log.records[..log.skipped.min(LOGGED as u64) as usize];
        records.sort_by_key(|record| record.index);
        let reason = |record: &Record| {
            Some(
                self.check(&record.words)
                    .err()?
                    .at_entry(record.index as usize),
            )
        };
        Skipped {
            count: log.skipped,
            reasons: records.iter().filter_map(reason).collect(),
            excess_count: (log.excess_count != 0).then_some(log.excess_count),
        }
    }
}
