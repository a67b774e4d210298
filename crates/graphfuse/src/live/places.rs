//! Where the memory of another library's fills and copies lives, and whether a kernel may stand in for them.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::ops::Range;

use graphfuse_plan::Region;
use graphfuse_plan::graph::Place;
use graphfuse_sys::*;

use crate::cuda::{Block, Context, HostMappings};
use crate::{Device, Result};

/// Asks the driver once for each allocation.
pub(super) struct Places {
    driver: &'static Driver,
    /// Each run of bytes' end and place, under its start.
    known: BTreeMap<u64, (u64, Place)>,
    /// Where each block of physical memory was first seen, if its owner maps it by hand.
    blocks: HashMap<u64, u64>,
    host: Option<HostMappings>,
    /// Whether two addresses seen so far may be the same byte, which a plan cannot express.
    pub aliased: bool,
}

/// What the driver says of an address: all zeros, if it does not know it.
#[derive(Default)]
struct Pointer {
    kind: CUmemorytype,
    managed: u32,
    ordinal: i32,
    context: CUcontext,
    reachable: u64,
    shareable: u32,
    pool: usize,
    range: [u64; 2],
    mapping: [u64; 2],
    block: u64,
}

impl Pointer {
    fn at(driver: &Driver, address: u64) -> Self {
        fn slot<T>(value: &mut T) -> *mut c_void {
            std::ptr::from_mut(value).cast()
        }
        let mut it = Self::default();
        let ([start, bytes], [mapped_at, mapped_bytes]) = (&mut it.range, &mut it.mapping);
        let questions = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, slot(&mut it.kind)),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, slot(&mut it.managed)),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, slot(&mut it.ordinal)),
            (CU_POINTER_ATTRIBUTE_CONTEXT, slot(&mut it.context)),
            (CU_POINTER_ATTRIBUTE_DEVICE_POINTER, slot(&mut it.reachable)),
            (
                CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                slot(&mut it.shareable),
            ),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, slot(&mut it.pool)),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, slot(start)),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, slot(bytes)),
            (CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, slot(mapped_at)),
            (CU_POINTER_ATTRIBUTE_MAPPING_SIZE, slot(mapped_bytes)),
            (CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, slot(&mut it.block)),
        ];
        for (question, answer) in questions {
            // SAFETY: each answer has room for its attribute. One that does not apply stays zero.
            if unsafe { driver.cuPointerGetAttribute(answer, question, address) }.is_err()
                && question == CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            {
                break;
            }
        }
        it
    }

    /// Whether it comes from `cuMemMap`, as PyTorch's expandable segments do.
    fn is_mapped_by_hand(&self) -> bool {
        self.context.is_null() && self.pool == 0 && self.shareable == 0
    }

    /// The bytes around `address` for which the driver would say the same.
    fn run(&self, address: u64) -> Option<Range<u64>> {
        let runs =
            [self.range, self.mapping].map(|[start, bytes]| start..start.saturating_add(bytes));
        (runs.into_iter().filter(|run| run.contains(&address)))
            .reduce(|a, b| a.start.max(b.start)..a.end.min(b.end))
    }
}

impl Places {
    pub fn new(driver: &'static Driver) -> Self {
        Self {
            driver,
            known: BTreeMap::new(),
            blocks: HashMap::new(),
            host: None,
            aliased: false,
        }
    }

    /// Drops what freeing and allocating since the last question may have made untrue.
    pub fn refresh(&mut self) {
        self.known.clear();
        self.host = None;
    }

    /// Notes an allocation node's memory, which is mapped only while the graph runs.
    pub fn reserve(&mut self, region: Region) {
        self.known
            .insert(region.start(), (region.end(), Place::Unknown));
    }

    /// The runs of bytes seen so far, in order. Each lies within one allocation.
    pub fn allocations(&self) -> Vec<Region> {
        let run = |(&start, &(end, _))| Region::linear(start, end - start);
        self.known.iter().filter_map(run).collect()
    }

    /// `Device` only where graphfuse's kernels can do the driver's work on all of `bytes`.
    pub fn of(&mut self, bytes: Range<u64>) -> Place {
        let (mut end, place) = self.run_from(bytes.start);
        while end < bytes.end {
            match self.run_from(end) {
                (further, same) if same == place => end = further,
                (_, Place::Unmapped) => return Place::Unmapped,
                _ => return Place::Unknown,
            }
        }
        place
    }

    fn run_from(&mut self, address: u64) -> (u64, Place) {
        match self.known.range(..=address).next_back() {
            Some((_, &(end, place))) if address < end => (end, place),
            _ => self.ask(address).unwrap_or((u64::MAX, Place::Unknown)),
        }
    }

    fn ask(&mut self, address: u64) -> Result<(u64, Place)> {
        let pointer = Pointer::at(self.driver, address);
        let place = match pointer.kind {
            _ if pointer.managed != 0 => Place::Managed,
            CU_MEMORYTYPE_HOST => Place::Pinned,
            CU_MEMORYTYPE_DEVICE => self.on_device(&pointer, address)?,
            _ if self
                .host
                .get_or_insert_with(HostMappings::now)
                .lack(address) =>
            {
                return Ok((u64::MAX, Place::Unmapped));
            }
            _ => return Ok((u64::MAX, Place::Pageable)),
        };
        let Some(run) = pointer.run(address) else {
            return Ok((u64::MAX, Place::Unknown));
        };
        if pointer.is_mapped_by_hand() && pointer.block != 0 {
            self.aliased |= *self.blocks.entry(pointer.block).or_insert(run.start) != run.start;
        }
        self.known.insert(run.start, (run.end, place));
        Ok((run.end, place))
    }

    fn on_device(&self, pointer: &Pointer, address: u64) -> Result<Place> {
        let Some(context) = active_context(self.driver, pointer.ordinal as u32)? else {
            return Ok(Place::Unknown);
        };
        let _entered = context.enter_relaxed()?;
        let ours = Pointer::at(self.driver, address).reachable == address
            && (pointer.context.is_null() || pointer.context == context.raw);
        Ok(match ours && !is_variable(pointer, context)? {
            true => Place::Device(context.ordinal),
            false => Place::Unknown,
        })
    }
}

/// Whether this is a module's variable. Kernels may read one through the constant cache, which a
/// write by the kernel before them need not clear. Unlike `cuMemAlloc`'s memory, it cannot be shared.
fn is_variable(pointer: &Pointer, context: &'static Context) -> Result<bool> {
    if pointer.context.is_null() || pointer.pool != 0 || pointer.shareable != 0 {
        return Ok(false);
    }
    let ordinary = Block::new(context, 0, &[])?;
    Ok(Pointer::at(context.driver, ordinary.address).shareable != 0)
}

/// A GPU's primary context, if it is in use. A peer's memory is no reason to open its GPU.
pub(super) fn active_context(driver: &Driver, ordinal: u32) -> Result<Option<&'static Context>> {
    let (mut device, mut active) = (0, 0);
    // SAFETY: the pointers are valid.
    unsafe {
        driver.cuDeviceGet(&mut device, ordinal as i32)?;
        driver.cuDevicePrimaryCtxGetState(device, &mut 0, &mut active)?;
    }
    (active != 0).then(|| context(ordinal)).transpose()
}

pub(super) fn context(ordinal: u32) -> Result<&'static Context> {
    Ok(Device::cuda(ordinal)?
        .context()
        .expect("a GPU has a context"))
}
