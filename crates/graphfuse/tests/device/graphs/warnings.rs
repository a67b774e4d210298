//! What a report says of reads that nothing feeds.

use graphfuse::{Buffer, Device, Entry, Graph, Result};
use serde_json::{Value, json};

use super::kit::{Kit, one};
use crate::Outcome;

tests! {
    Both: [a_loop_that_cannot_end_is_named, a_read_of_fresh_memory_is_named],
}

/// The nodes of each warning with this code, which must be the same before and after building.
fn warned(graph: Graph, code: &str) -> Result<Value> {
    let [before, after] = [graph.report()?, graph.build()?.report()].map(|report| {
        let all: Value = serde_json::from_str(&report.to_json()).unwrap();
        let found = all["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["code"] == code);
        Value::from_iter(found.map(|it| it["nodes"].clone()))
    });
    assert_eq!(before, after);
    Ok(before)
}

fn a_loop_that_cannot_end_is_named(device: &Device) -> Outcome {
    let (kit, both) = (Kit::new(device)?, device.alloc::<u32>(2)?);
    let (value, other) = (both.slice(..1)?, both.slice(1..)?);
    let nested = |body: &mut Graph, target: &Buffer<u32>| {
        let mut inner = device.graph();
        inner.zero(target)?;
        body.run_if(&other, inner)
    };
    type Body<'a> = &'a dyn Fn(&mut Graph) -> Result<graphfuse::Node>;
    let bodies: [(Body<'_>, bool); 7] = [
        (&|body| body.kernel(&kit.count_down, one(), (&other,)), true),
        (&|body| body.copy(&other, &value), true),
        (&|body| nested(body, &other), true),
        (
            &|body| body.kernel(&kit.count_down, one(), (&value,)),
            false,
        ),
        (&|body| body.zero(&both), false),
        (&|body| nested(body, &value), false),
        (
            &|body| body.kernel(&kit.opaque, one(), (&other, 1, 1)),
            false,
        ),
    ];
    for (index, (fill_in, is_endless)) in bodies.into_iter().enumerate() {
        let [mut graph, mut body, once] = [(); 3].map(|()| device.graph());
        fill_in(&mut body)?;
        graph.run_if(&value, once)?;
        graph.run_while(&value, body)?;
        let expected = if is_endless {
            json!([["1"]])
        } else {
            json!([])
        };
        assert_eq!(warned(graph, "endless_loop")?, expected, "body {index}");
    }
    Ok(())
}

fn a_read_of_fresh_memory_is_named(device: &Device) -> Outcome {
    let (kit, out) = (Kit::new(device)?, device.alloc::<u32>(2)?);
    type Before<'a> = &'a dyn Fn(&mut Graph, &Buffer<u32>) -> Result<graphfuse::Node>;
    let cases: [(Before<'_>, bool); 6] = [
        (&|graph, _| graph.zero(&out), true),
        (&|graph, fresh| graph.zero(fresh.slice(2..)?), true),
        (&|graph, fresh| graph.zero(fresh), false),
        (
            &|graph, fresh| graph.kernel(&kit.bump, one(), (fresh, 4, 1)),
            false,
        ),
        (
            &|graph, _| graph.kernel(&kit.opaque, one(), (&out, 1, 1)),
            false,
        ),
        (
            &|graph, fresh| {
                graph.batch([
                    Entry::zero(fresh.slice(2..)?),
                    Entry::copy(fresh.slice(..2)?, fresh.slice(2..)?),
                ])
            },
            false,
        ),
    ];
    for (index, (before, is_unwritten)) in cases.into_iter().enumerate() {
        let (mut graph, mut child) = (device.graph(), device.graph());
        let fresh = graph.alloc::<u32>(4)?;
        before(&mut graph, &fresh)?;
        graph.copy(&out, fresh.slice(..2)?)?;
        child.kernel(&kit.mix, one(), (&out, &fresh.slice(..2)?, 2, 0))?;
        graph.child(child)?;
        graph.run_if(&fresh.slice(..1)?, device.graph())?;
        graph.fill(&fresh, 1)?;
        graph.copy(&out, fresh.slice(..2)?)?;
        let expected = if is_unwritten {
            json!([["2", "4", "3/0"]])
        } else {
            json!([])
        };
        assert_eq!(warned(graph, "unwritten")?, expected, "case {index}");
    }
    Ok(())
}
