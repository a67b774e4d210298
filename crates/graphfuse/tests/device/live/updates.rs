//! Updating an optimised instance through the original's handles.

use graphfuse::{CapturedGraph, Device, Entry, ErrorKind, Rule};
use graphfuse_sys::*;

use super::{Raw, add, add_child, counted, transfer_node, typed, with_kernel};
use crate::Outcome;
use crate::lifetimes::watched;
use crate::model::{Work, copy, fill};
use crate::raw::cuda;
use crate::raw::{Captured, handle, stall};

tests! {
    Both: [a_null_graph_is_refused],
    Hopper: [a_kernel_compiled_for_other_clusters_takes_effect],
    Gpu: [
        fused_nodes_are_updated_without_instantiating_again,
        an_update_may_undo_a_rewrite,
        a_disabled_fill_passes_order_on,
        a_refused_update_changes_nothing,
        an_instance_holds_the_memory_of_its_updates,
    ],
}

fn a_null_graph_is_refused(_: &Device) -> Outcome {
    // SAFETY: null is refused before any use.
    let refusal = unsafe { CapturedGraph::from_raw(std::ptr::null_mut(), ()) }.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Invalid);
    Ok(())
}

fn fused_nodes_are_updated_without_instantiating_again(device: &Device) -> Outcome {
    let (bytes, mut raw) = (device.alloc::<u8>(50)?, Raw::new());
    let fills = raw.count_up(bytes.address(), 40);
    let (_, child) = add_child(raw.graph, raw.last.as_slice());
    let mix = |add| [bytes.address() + 49, 1, add];
    let kernel = with_kernel(c"mix", mix(1), |mut it| add(child, &[], &mut it));
    let mut exec = raw.into_exec(device)?;
    assert_eq!(exec.report()?.nodes_after(), 3);

    let mut expected = [counted(40), vec![0; 10]].concat();
    exec.set(fills[3].0, Entry::fill(bytes.slice(3..4)?, 200))?;
    exec.set(fills[4].0, Entry::fill(bytes.slice(42..44)?, 201))?;
    exec.set_enabled(fills[5].0, false)?;
    // SAFETY: the kernel stays within the buffer.
    with_kernel(c"mix", mix(7), |it| unsafe {
        exec.set_raw(kernel.0, (&raw const it).cast())
    })?;
    exec.launch()?;
    expected[3..6].copy_from_slice(&[200, 0, 0]);
    (expected[42], expected[43], expected[49]) = (201, 201, 7);
    assert_eq!(bytes.download()?, expected);

    exec.set_enabled(fills[5].0, true)?;
    exec.set_enabled(kernel.0, false)?;
    exec.launch()?;
    expected[5] = 6;
    assert_eq!((bytes.download()?, exec.instantiations()), (expected, 1));
    Ok(())
}

fn an_update_may_undo_a_rewrite(device: &Device) -> Outcome {
    let (bytes, mut raw) = (device.alloc::<u8>(16)?, Raw::new());
    let at = |offset| bytes.address() + offset;
    // The first is a dead write, and the copy reads bytes that were just filled.
    raw.work(Work::Fill(fill(at(0), 1, 1, 4)));
    let second = raw.work(Work::Fill(fill(at(0), 2, 1, 4)));
    raw.work(Work::Copy(copy(at(8), at(0), 4)));
    let mut exec = raw.into_exec(device)?;
    let (first, other) = (device.stream()?, device.stream()?);
    let stalled = stall(&first);
    exec.launch_on(&first)?;
    exec.set_enabled(second.0, false)?;
    // A new instance, on another stream, still runs second.
    exec.launch_on(&other)?;
    drop(stalled);
    assert_eq!(bytes.download()?, [[1; 4], [0; 4], [1; 4], [0; 4]].concat());
    exec.set_enabled(second.0, true)?;
    exec.launch()?;
    assert_eq!(bytes.download()?, [[2; 4], [0; 4], [2; 4], [0; 4]].concat());
    Ok(())
}

/// With `cuGraphNodeSetEnabled`, driver 580 runs the last fill before the kernel has finished.
fn a_disabled_fill_passes_order_on(device: &Device) -> Outcome {
    let (bytes, mut raw) = (device.alloc::<u8>(1 << 20)?, Raw::new());
    raw.mix(&bytes, 1);
    let node = raw.work(Work::Fill(fill(bytes.address(), 5, 1, 4)));
    // The child keeps the two fills apart, so that both stay the driver's nodes.
    raw.last = Some(add_child(raw.graph, &[node]).0);
    raw.work(Work::Fill(fill(bytes.address() + (1 << 20) - 4, 9, 1, 4)));
    let mut exec = raw.into_exec(device)?;
    exec.set_enabled(node.0, false)?;
    exec.launch()?;
    device.synchronize()?;
    let got = bytes.download()?;
    assert_eq!((got[0], got[(1 << 20) - 1]), (1, 9));
    Ok(())
}

fn a_refused_update_changes_nothing(device: &Device) -> Outcome {
    let (bytes, mut raw) = (device.alloc::<u8>(8)?, Raw::new());
    let node = raw.count_up(bytes.address(), 8)[2].0;
    let empty = raw.then(typed(CU_GRAPH_NODE_TYPE_EMPTY)).0;
    let (mut exec, stream) = (raw.into_exec(device)?, device.stream()?);

    let wide = exec
        .set(node, fill(bytes.address(), 256, 1, 1))
        .unwrap_err();
    assert_eq!(wide.rule(), Some(Rule::Value));
    let no_width = transfer_node(Work::Fill(fill(bytes.address(), 1, 1, 0)));
    for (refusal, words) in [
        (Err(wide), "node 2: value"),
        (
            exec.set(node, copy(bytes.address(), bytes.address() + 4, 4)),
            "keeps its kind",
        ),
        (exec.set(node, Entry::zero(bytes.slice(..0)?)), "disable it"),
        (
            // SAFETY: the driver refuses these parameters.
            unsafe { exec.set_raw(node, (&raw const no_width).cast()) },
            "node 2: cuGraphNodeSetParams",
        ),
        (exec.set_enabled(empty, false), "node 8: only kernels"),
        (
            exec.set_enabled(std::ptr::dangling_mut(), false),
            "no node of this graph",
        ),
        (
            exec.launch_on(&Device::cpu().stream()?),
            "the stream is on cpu",
        ),
    ] {
        let message = refusal.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    Captured::new(handle(&stream), || {
        assert_eq!(exec.launch_on(&stream).unwrap_err().kind(), ErrorKind::Busy);
        Ok(())
    })?;
    exec.launch()?;
    assert_eq!((bytes.download()?, exec.instantiations()), (counted(8), 1));
    assert_eq!(
        Raw::new().into_exec(&Device::cpu()).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    Ok(())
}

fn an_instance_holds_the_memory_of_its_updates(device: &Device) -> Outcome {
    let (bytes, mut raw) = (device.alloc::<u8>(64)?, Raw::new());
    raw.count_up(bytes.address(), 32);
    let node = raw.work(Work::Copy(copy(
        bytes.address() + 32,
        bytes.address() + 48,
        4,
    )));
    let mut exec = raw.into_exec(device)?;
    let (source, watch) = watched(&device.upload(&[9u8; 32])?)?;
    exec.set(node.0, Entry::copy(bytes.slice(32..)?, source))?;
    let stream = device.stream()?;
    let stalled = stall(&stream);
    exec.launch_on(&stream)?;
    drop(exec);
    assert!(watch.is_alive());
    drop(stalled);
    assert_eq!(bytes.download()?, [counted(32), vec![9; 32]].concat());
    watch.wait_until_dropped(device)
}

fn a_kernel_compiled_for_other_clusters_takes_effect(device: &Device) -> Outcome {
    const PTX: &str = concat!(include_str!("../graphs/hopper.ptx"), "\0");
    let (x, mut raw) = (device.alloc::<u32>(4)?, Raw::new());
    // SAFETY: the text ends in a zero.
    let module = super::ask(|it| unsafe { cuda().cuModuleLoadData(it, PTX.as_ptr().cast()) });
    let with_ranks = |name: &std::ffi::CStr, user: &mut dyn FnMut(CUgraphNodeParams)| {
        with_kernel(c"mix", [x.address(), 0, 0], |mut params| {
            // SAFETY: this is the member in use, and the module is never unloaded.
            let kernel = unsafe { &mut params.params.kernel };
            // SAFETY: as above.
            kernel.func =
                super::ask(|it| unsafe { cuda().cuModuleGetFunction(it, module, name.as_ptr()) });
            (kernel.grid_dim_x, kernel.block_dim_x) = (4, 1);
            user(params);
        })
    };
    with_ranks(c"cluster_ranks", &mut |params| _ = raw.then(params));
    let node = raw.last.unwrap();
    let mut exec = raw.into_exec(device)?;
    for (name, expected) in [
        (c"ranks_of_two", [20, 21, 20, 21]),
        (c"ranks_of_four", [40, 41, 42, 43]),
        (c"cluster_ranks", [10; 4]),
    ] {
        with_ranks(name, &mut |params| {
            // SAFETY: each kernel writes the element of its block.
            unsafe { exec.set_raw(node.0, (&raw const params).cast()) }.unwrap()
        });
        exec.launch()?;
        assert_eq!(x.download()?, expected, "{name:?}");
    }
    Ok(())
}
