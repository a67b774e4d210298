//! The driver's recorded answers. The file was made on an H100 with driver 580.178.04.

use graphfuse::internal::Unfused;
use graphfuse::{Access, Buffer, CUDA_MEMSET_NODE_PARAMS, Device, Rule};
use serde_json::Value;

use crate::Outcome;
use crate::model::fill;

tests! { Both: [every_recorded_case_gets_the_drivers_verdict_and_bytes] }

fn fnv1a64(bytes: &[u8]) -> String {
    let hash = bytes.iter().fold(0xcbf29ce484222325u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100000001b3)
    });
    format!("{hash:016x}")
}

fn params(json: &Value, base: u64) -> CUDA_MEMSET_NODE_PARAMS {
    let field = |key| json[key].as_u64().unwrap();
    CUDA_MEMSET_NODE_PARAMS {
        dst: base.wrapping_add(field("offset")),
        pitch: field("pitch") as usize,
        value: field("value") as u32,
        element_size: field("element_size") as u32,
        width: field("width") as usize,
        height: field("height") as usize,
    }
}

/// Memory that no other buffer follows directly. Some cases start at its end, which must be nobody's.
fn secluded(device: &Device, len: usize) -> graphfuse::Result<Buffer<u8>> {
    let mut host = vec![0u64; len];
    let mut address = host.as_mut_ptr().expose_provenance() as u64;
    device.synchronize()?;
    // SAFETY: the pointer is valid. Either kind of memory is longer than `len`, and outlives the buffer.
    unsafe {
        if device.ordinal().is_some() {
            crate::raw::cuda().cuMemAlloc(&mut address, 2 * len)?;
        }
        device.wrap(address, len, Access::ReadWrite, host)
    }
}

fn every_recorded_case_gets_the_drivers_verdict_and_bytes(device: &Device) -> Outcome {
    let start: Vec<u8> = (0..65536).map(|i| (i % 251) as u8).collect();
    let memory = secluded(device, start.len())?;
    let spare = device.alloc::<u8>(1)?;
    let (mut cases, mut driver_faults, mut allowed_updates) = (0, 0, 0);
    for line in include_str!("memset-verdicts.jsonl").lines() {
        cases += 1;
        let case: Value = serde_json::from_str(line)?;
        let first = params(&case["params"], memory.address());
        let accepted = case["add"] == "CUDA_SUCCESS";
        memory.upload(&start)?;

        let mut batch = match device.batch([first]) {
            Ok(batch) => batch,
            Err(error) => {
                let text = error.to_string();
                assert!(
                    text.starts_with(&format!("entry 0: {} ", error.field().unwrap()))
                        && text.contains("\nhelp: "),
                    "{text}"
                );
                if accepted {
                    let too_wide = u64::from(first.value) >> (8 * first.element_size) != 0;
                    assert_eq!(
                        error.rule(),
                        Some(if too_wide {
                            Rule::Value
                        } else {
                            Rule::Overflow
                        }),
                        "{line}"
                    );
                    assert!(too_wide || case["in_bounds"] == false, "{line}");
                    driver_faults += 1;
                }
                assert!(memory.download()? == start, "{line}");
                continue;
            }
        };
        assert!(accepted, "{line}");
        batch.replay()?;
        let mut last = first;
        if !case["update_to"].is_null() {
            let second = params(&case["update_to"], memory.address());
            let before = fnv1a64(&memory.download()?);
            memory.upload(&start)?;
            batch.set(0, second)?;
            batch.replay()?;
            if case["update"] == "CUDA_SUCCESS" {
                last = second;
            } else {
                // The driver kept the old fill. Ours must equal a new node with the new one.
                allowed_updates += 1;
                assert_eq!(before, case["fnv1a64"], "{line}");
                let updated = memory.download()?;
                memory.upload(&start)?;
                Unfused::new(&batch, false)?.replay_on(device.default_stream()?)?;
                assert!(memory.download()? == updated, "{line}");
                memory.upload(&start)?;
                batch.set(0, first)?;
                batch.replay()?;
            }
        }
        assert_eq!(fnv1a64(&memory.download()?), case["fnv1a64"], "{line}");

        // A lone entry may be a driver node. With a companion it is our kernel's.
        memory.upload(&start)?;
        device
            .batch([last, fill(spare.address(), 0, 1, 1)])?
            .run()?;
        assert_eq!(
            fnv1a64(&memory.download()?),
            case["fnv1a64"],
            "fused: {line}"
        );
    }
    assert_eq!(cases, 554);
    assert_eq!((driver_faults, allowed_updates), (42, 31));
    Ok(())
}
