use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use graphfuse_plan::graph::{Access, Accesses, Attributes, Edge, EdgeData, Kernel, Kind};
use graphfuse_plan::optimise::{Options, is_futile, optimise};
use graphfuse_plan::order::{self, Hazard};
use graphfuse_plan::{NodeId, Plan};

use crate::graphs::*;

/// Kernels over a few regions that come up again and again.
fn random_nodes(rng: &mut Rng) -> Plan {
    let pool: Vec<_> = (0..rng.usize(1..30)).map(|_| random_region(rng)).collect();
    unordered((0..rng.usize(..40)).map(|_| {
        let [reads, writes] = [3, 2].map(|most| {
            (0..rng.u8(..most))
                .map(|_| pool[rng.usize(..pool.len())])
                .collect::<Vec<_>>()
        });
        if rng.u8(..40) == 0 {
            barrier()
        } else {
            kernel(&reads, &writes)
        }
    }))
}

fn pairs(plan: &Plan) -> impl Iterator<Item = (NodeId, NodeId)> + use<> {
    plan.ids()
        .flat_map(|to| (0..to.0).map(move |from| (NodeId(from), to)))
}

#[test]
fn inferred_edges_are_the_fewest_that_order_every_conflict() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let mut plan = random_nodes(rng);
        // Every other plan is given as a chain with a link or two missing.
        let linked = |from: NodeId, to: NodeId| seed % 2 == 1 && from.0 + 1 == to.0;
        plan.edges = pairs(&plan)
            .filter(|&(from, to)| rng.u8(..100) < if linked(from, to) { 95 } else { 1 })
            .map(|(from, to)| Edge::new(from, to))
            .collect();
        let conflicts = pairs(&plan).filter(|&(a, b)| {
            contested(&plan[a].kind, &plan[b].kind).is_none_or(|bytes| !bytes.is_empty())
        });
        let all: Vec<_> = conflicts
            .map(|(from, to)| Edge::new(from, to))
            .chain(plan.edges.clone())
            .collect();
        let reach = closure(plan.nodes.len(), &all);
        let leads = |from: NodeId, to: NodeId| reach[from.index()] >> to.0 & 1 == 1;
        let needed = all.iter().filter(|edge| {
            !plan
                .ids()
                .any(|via| leads(edge.from, via) && leads(via, edge.to))
        });
        let expected = Vec::from_iter(needed.copied().collect::<BTreeSet<_>>());
        assert_eq!(order::infer(&plan).unwrap(), expected, "seed {seed}");
    }
}

/// Long enough for edges that pass hundreds of nodes, over whole buffers and now and then a part.
#[test]
fn long_plans_get_the_fewest_edges_too() {
    let mut longest = 0;
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let (buffers, count) = (rng.u64(2..400), rng.usize(100..500));
        let mut buffer = || bytes(8 * rng.u64(..buffers), 8 + u64::from(rng.u8(..50) == 0));
        let mut plan = unordered((0..count).map(|at| {
            let reads = Vec::from_iter((0..at % 3).map(|_| buffer()));
            kernel(&reads, &[buffer()])
        }));
        if seed % 2 == 1 {
            let given = pairs(&plan).filter(|_| rng.usize(..count) == 0);
            plan.edges = edges(given.map(|(from, to)| (from.0, to.0)));
        }
        let accesses = Vec::from_iter(plan.nodes.iter().map(|node| {
            let mut list = Vec::new();
            node.kind.accesses(&mut list);
            list
        }));
        let clash = |a: &Access, b: &Access| {
            (a.writes || b.writes)
                && a.region.start() < b.region.end()
                && b.region.start() < a.region.end()
        };
        let given = BTreeSet::from_iter(plan.edges.iter().copied());
        let (mut before, mut expected) = (Vec::<Vec<bool>>::new(), BTreeSet::new());
        for to in 0..count {
            let mut ours = vec![false; count];
            for from in (0..to).rev() {
                let edge = Edge::new(NodeId(from as u32), NodeId(to as u32));
                let meets = |a| accesses[to].iter().any(|b| clash(a, b));
                if !ours[from] && (given.contains(&edge) || accesses[from].iter().any(meets)) {
                    (0..from).for_each(|at| ours[at] |= before[from][at]);
                    ours[from] = true;
                    longest = longest.max(to - from);
                    expected.insert(edge);
                }
            }
            before.push(ours);
        }
        let expected = Vec::from_iter(expected);
        assert_eq!(order::infer(&plan).unwrap(), expected, "seed {seed}");

        // Every edge that a path implies goes again, under any numbering of the nodes.
        let implied = pairs(&plan).filter(|(from, to)| before[to.index()][from.index()]);
        let some = implied
            .filter(|_| rng.u8(..20) == 0)
            .map(|(from, to)| Edge::new(from, to));
        let all = Vec::from_iter(some.chain(expected.iter().copied()));
        let mut names = Vec::from_iter(plan.ids());
        if seed % 4 < 2 {
            rng.shuffle(&mut names);
        }
        let renamed = |edge: &Edge| Edge::new(names[edge.from.index()], names[edge.to.index()]);
        plan.edges = all.iter().map(renamed).collect();
        let expected = Vec::from_iter(BTreeSet::from_iter(expected.iter().map(renamed)));
        assert_eq!(order::reduce(&plan).unwrap(), expected, "seed {seed}");
    }
    assert!(longest > 300, "{longest}");
}

#[test]
fn optimising_is_futile_only_where_it_changes_nothing() {
    let (mut futile, mut changed) = (0, 0);
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let (buffers, odds) = (1 << rng.u8(..9), 4 << rng.u8(..10));
        let mut plan = unordered((0..rng.u8(2..100)).map(|_| {
            let [a, b] = [(); 2].map(|()| bytes(4096 * rng.u64(..buffers), 64));
            match rng.u32(..odds) {
                0 => fill(a, 1),
                1 => barrier(),
                2 => Kind::Kernel(Arc::new(Kernel {
                    accesses: Some(Accesses::new([a], [])),
                    attributes: Attributes {
                        cooperative: true,
                        ..Attributes::default()
                    },
                    ..Kernel::default()
                })),
                _ if rng.bool() => kernel(&[], &[b]),
                _ => kernel(&[a], &[b]),
            }
        }));
        plan.edges = order::infer(&plan).unwrap();
        let changes = optimise(&plan, &Options::default()).unwrap().changed();
        assert!(!(is_futile(&plan) && changes), "seed {seed}");
        futile += u32::from(is_futile(&plan));
        changed += u32::from(changes);
    }
    assert!(futile > 200 && changed > 200, "{futile}, {changed}");
}

#[test]
fn hazards_are_real_and_mending_them_leaves_none() {
    let mut found = 0;
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let mut plan = random_nodes(rng);
        plan.edges = order::infer(&plan).unwrap();
        plan.edges.retain(|_| rng.u8(..8) > 0);
        let before = closure(plan.nodes.len(), &plan.edges);
        let hazards = order::hazards(&plan).unwrap();
        assert!(hazards.complete);
        for Hazard {
            first,
            second,
            bytes,
        } in hazards.found
        {
            let shared = contested(&plan[first].kind, &plan[second].kind).unwrap();
            assert!(
                !bytes.is_empty() && bytes.into_iter().all(|at| shared.contains(&(at as usize))),
                "seed {seed}"
            );
            assert_eq!(before[first.index()] >> second.0 & 1, 0, "seed {seed}");
            plan.connect(first, second);
            found += 1;
        }
        let after = closure(plan.nodes.len(), &plan.edges);
        for (a, b) in pairs(&plan).filter(|(a, b)| after[a.index()] >> b.0 & 1 == 0) {
            assert!(
                contested(&plan[a].kind, &plan[b].kind).is_none_or(|bytes| bytes.is_empty()),
                "seed {seed}"
            );
        }
    }
    assert!(found > 500);
}

#[test]
fn a_disabled_node_is_ordered_but_is_no_hazard() {
    let mut plan = unordered([fill(tile(0, 4, 4, 16), 1), fill(bytes(34, 8), 2)]);
    assert_eq!(order::hazards(&plan).unwrap().found[0].bytes, 34..36);
    plan.nodes[0].enabled = false;
    assert_eq!(order::hazards(&plan).unwrap().found, []);
    assert_eq!(order::infer(&plan).unwrap(), edges([(0, 1)]));
}

#[test]
fn a_cycle_names_its_nodes_and_no_others() {
    let mut plan = unordered([
        Kind::Empty,
        fill(bytes(0, 8), 1),
        copy(bytes(8, 8), bytes(0, 8)),
        Kind::Empty,
    ]);
    plan.nodes[1].name = Some("clear".into());
    plan.edges = edges([(3, 0), (2, 3), (3, 1)]);
    let message = order::infer(&plan).unwrap_err().to_string();
    assert!(
        message.starts_with(
            "the edges form a cycle: node 1 \"clear\" → node 2 → node 3 → node 1 \"clear\"\nhelp: "
        ),
        "{message}"
    );
    plan.edges = edges([(2, 2)]);
    assert_eq!(
        order::topological(&plan).unwrap_err().nodes,
        [(NodeId(2), None)]
    );

    let mut ring = chain(vec![Kind::Empty; 100_000]);
    ring.connect(NodeId(99_999), NodeId(0));
    assert!(
        order::reduce(&ring)
            .unwrap_err()
            .to_string()
            .contains("(99987 more) → node 99999 → node 0")
    );
}

#[test]
fn an_edge_with_data_replaces_the_inferred_one_and_implies_nothing() {
    let mut plan = unordered(vec![kernel(&[], &[bytes(0, 8)]); 3]);
    let data = EdgeData {
        from_port: 1,
        to_port: 0,
        kind: 1,
    };
    plan.edges = edges([(0, 1), (0, 2)]);
    plan.edges[0].data = data;
    let expected = [plan.edges.clone(), edges([(1, 2)])].concat();
    assert_eq!(order::infer(&plan).unwrap(), expected);
}

#[test]
fn shuffling_reaches_every_legal_order_and_no_other() {
    let mut plan = unordered(vec![Kind::Empty; 4]);
    plan.edges = edges([(3, 1), (1, 0)]);
    let ids = |order: Vec<NodeId>| order.iter().map(|id| id.0.to_string()).collect::<String>();
    let seen: BTreeSet<_> = (0..200)
        .map(|seed| ids(order::shuffled(&plan, seed).unwrap()))
        .collect();
    assert_eq!(Vec::from_iter(seen), ["2310", "3102", "3120", "3210"]);
    assert_eq!(ids(order::topological(&plan).unwrap()), "2310");
}

#[test]
fn large_ordinary_shapes_get_their_exact_edges() {
    const N: u64 = 20_000;
    let strips = unordered((0..N).map(|at| fill(tile(4 * at, 4, 1 << 20, 4 * N), 0)));
    assert_eq!(order::infer(&strips).unwrap(), []);

    // Two caches take turns: write a slot, then read the whole.
    let caches = unordered((0..N).map(|at| match (at % 2) << 32 {
        base if at % 4 < 2 => fill(bytes(base + at, 1), 0),
        base => kernel(&[bytes(base, N)], &[]),
    }));
    assert_eq!(
        order::infer(&caches).unwrap(),
        edges((2..N as u32).map(|to| (to - 2, to)))
    );

    let mut fan = unordered((0..N).map(|at| fill(bytes(at, 1), 0)));
    fan.add(kernel(&[bytes(0, N)], &[]));
    assert_eq!(
        order::infer(&fan).unwrap(),
        edges((0..N as u32).map(|from| (from, N as u32)))
    );
}

#[test]
fn all_waiting_for_all_takes_few_edges_and_loses_no_order() {
    const N: u32 = 3000;
    let writers = (0..N).map(|at| fill(bytes(at.into(), 1), 0));
    let plan = unordered(writers.chain((0..N).map(|_| kernel(&[bytes(0, N.into())], &[]))));
    let inferred = order::infer(&plan).unwrap();
    assert!(inferred.len() < 30 * N as usize, "{}", inferred.len());
    // A reader is safe behind all the writers, or behind another reader.
    let mut writers_before = vec![0; 2 * N as usize];
    for edge in inferred {
        assert!(edge.from < edge.to);
        writers_before[edge.to.index()] += if edge.from.0 < N { 1 } else { N };
    }
    assert!(writers_before[N as usize..].iter().all(|&count| count >= N));
}

#[test]
fn accesses_are_added_in_any_order() {
    let mut rng = Rng::with_seed(1);
    for count in 0..12 {
        let (mut accesses, mut expected) = (Accesses::default(), [Vec::new(), Vec::new()]);
        for _ in 0..count {
            let (region, writes) = (random_region(&mut rng), rng.bool());
            accesses.add(Access { region, writes });
            expected[usize::from(writes)].push(region);
        }
        assert_eq!([accesses.reads(), accesses.writes()], expected);
    }
}
