//! That the nodes before and after account for each other.

use super::{Fault, Verdict};
use crate::graph::{Attributes, Kind, Node, Place};
use crate::ir::{Fate, Map, Origin};
use crate::{NodeId, Op, Plan, Region};

/// What the map says of each node, once that is known to be consistent.
pub(super) struct Roles {
    /// For each node before: whether it must keep its order.
    pub anchored: Vec<bool>,
    /// For each node before: its segment, and its index among the members.
    pub members: Vec<Option<(u32, u32)>>,
    /// For each node after: its segment, and its branch there.
    pub branches: Vec<Option<(u32, u32)>>,
}

pub(super) fn confirm(before: &Plan, after: &Plan, map: &Map) -> Verdict<Roles> {
    let count = after.nodes.len();
    Fault::Map.unless(
        map.fates.len() == before.nodes.len() && map.origins.len() == count,
        None,
    )?;
    let inside = after
        .edges
        .iter()
        .all(|edge| edge.from.max(edge.to).index() < count);
    Fault::Map.unless(inside, None)?;
    let roles = roles(before, after, map)?;

    // For each new batch, where its entries start in `unclaimed`: the bytes that no node has claimed.
    let (mut firsts, mut unclaimed) = (vec![0; count], Vec::new());
    for (id, origin) in after.ids().zip(&map.origins) {
        let sound = match (*origin, &after[id].kind) {
            (Origin::Kept(old), _) => {
                matches!(map.fates.get(old.index()), Some(Fate::Kept { node, .. }) if *node == id)
            }
            (Origin::Batch, Kind::Batch(batch)) => {
                firsts[id.index()] = unclaimed.len();
                unclaimed.extend(batch.ops.iter().map(|op| i128::from(op.dst().bytes())));
                after[id].enabled && roles.branches[id.index()].is_some()
            }
            (Origin::Join, Kind::Empty) => roles.branches[id.index()].is_none(),
            _ => false,
        };
        Fault::Map.unless(sound, None)?;
    }

    let mut fills = vec![
        None;
        if map.segments.is_empty() {
            0
        } else {
            before.nodes.len()
        }
    ];
    for (index, segment) in (0..).zip(&map.segments) {
        for (id, fill) in &segment.fills {
            let member = roles.members.get(id.index()).copied().flatten();
            Fault::Map.unless(member.is_some_and(|(segment, _)| segment == index), None)?;
            let copy = plain(&before[*id]).filter(|(op, _)| op.src().is_some());
            let fits = copy.is_some_and(|(op, _)| op.dst() == fill.dst()) && fill.src().is_none();
            Fault::NotFilled.unless(fits && fills[id.index()].replace(fill).is_none(), *id)?;
        }
    }

    for (id, fate) in before.ids().zip(&map.fates) {
        let (old, segment) = (
            &before[id],
            roles.members[id.index()].map(|(segment, _)| segment),
        );
        let fill = fills.get(id.index()).copied().flatten();
        if let Some(node) = fate.node() {
            let branch = roles
                .branches
                .get(node.index())
                .ok_or_else(|| Fault::Map.at(id))?;
            Fault::Map.unless(branch.map(|(segment, _)| segment) == segment, id)?;
        }
        match *fate {
            Fate::Kept { node, .. } => {
                Fault::Map.unless(
                    map.origins[node.index()] == Origin::Kept(id) && fill.is_none(),
                    id,
                )?;
                Fault::Changed.unless(same(old, &after[node]), id)?;
            }
            Fate::Fused { node, entry, .. } => {
                let (Origin::Batch, Kind::Batch(batch)) =
                    (map.origins[node.index()], &after[node].kind)
                else {
                    return Err(Fault::Map.at(id));
                };
                let (op, device) = plain(old).ok_or_else(|| Fault::Changed.at(id))?;
                let whole = batch
                    .ops
                    .get(entry as usize)
                    .ok_or_else(|| Fault::Entry.at(id))?;
                Fault::Entry.unless(
                    device == batch.device && is_part(fill.unwrap_or(&op), whole),
                    id,
                )?;
                unclaimed[firsts[node.index()] + entry as usize] -= i128::from(op.dst().bytes());
            }
            Fate::Overwritten => {
                Fault::Changed.unless(segment.is_some() && plain(old).is_some(), id)?
            }
            Fate::Removed => {
                Fault::Changed.unless(
                    matches!(old.kind, Kind::Empty) && !roles.anchored[id.index()],
                    id,
                )?;
            }
            Fate::Disabled { .. } => return Err(Fault::Map.at(id)),
        }
    }
    // Parts of one entry that overlap are found as a race, so equal sizes mean equal bytes.
    Fault::Entry.unless(unclaimed.iter().all(|&bytes| bytes == 0), None)?;
    Ok(roles)
}

fn roles(before: &Plan, after: &Plan, map: &Map) -> Verdict<Roles> {
    let mut roles = Roles {
        anchored: before
            .nodes
            .iter()
            .map(|node| !may_move(&node.kind))
            .collect(),
        members: vec![None; before.nodes.len()],
        branches: vec![None; after.nodes.len()],
    };
    for edge in before.edges.iter().filter(|edge| !edge.data.is_ordinary()) {
        (
            roles.anchored[edge.from.index()],
            roles.anchored[edge.to.index()],
        ) = (true, true);
    }
    let claim = |list: &mut [Option<_>], id: NodeId, role| {
        let free = list
            .get_mut(id.index())
            .is_some_and(|slot| slot.replace(role).is_none());
        Fault::Map.unless(free, None)
    };
    for (index, segment) in (0..).zip(&map.segments) {
        for (at, &id) in (0..).zip(&segment.members) {
            claim(&mut roles.members, id, (index, at))?;
            Fault::Moved.unless(!roles.anchored[id.index()], id)?;
        }
        Fault::Map.unless(
            !segment.branches.is_empty() && !segment.branches.iter().any(Vec::is_empty),
            None,
        )?;
        for (at, branch) in (0..).zip(&segment.branches) {
            branch
                .iter()
                .try_for_each(|&id| claim(&mut roles.branches, id, (index, at)))?;
        }
    }
    Ok(roles)
}

/// Whether the node does nothing but touch known bytes from one device.
fn may_move(kind: &Kind) -> bool {
    match kind {
        Kind::Empty => true,
        Kind::Batch(it) => !it.is_lowered,
        Kind::Transfer(it) => matches!(it.dst, Place::Device(_)) && it.src == it.dst,
        Kind::OpaqueFill(it) | Kind::OpaqueCopy(it) => it.accesses.is_some() && it.device.is_some(),
        Kind::Kernel(it) => it.accesses.is_some() && it.attributes == Attributes::default(),
        _ => false,
    }
}

/// The work and the device of an enabled fill or copy.
pub(super) fn plain(node: &Node) -> Option<(Op, u32)> {
    match node.kind {
        Kind::Transfer(it) if node.enabled => match it.dst {
            Place::Device(device) => Some((it.op, device)),
            _ => None,
        },
        _ => None,
    }
}

/// Whether two nodes are the same but for what their bodies hold.
fn same(a: &Node, b: &Node) -> bool {
    let kinds = match (&a.kind, &b.kind) {
        (Kind::Child(_), Kind::Child(_)) => true,
        (Kind::Conditional(a), Kind::Conditional(b)) => {
            a.condition == b.condition && a.bodies.len() == b.bodies.len()
        }
        (a, b) => a == b,
    };
    kinds && a.enabled == b.enabled && a.name == b.name
}

/// Whether `whole` writes all that `part` does, with the same bytes.
fn is_part(part: &Op, whole: &Op) -> bool {
    let place = place_in(part.dst(), whole.dst());
    place.is_some()
        && match (part.src(), whole.src()) {
            (Some(part), Some(whole)) => place_in(part, whole) == place,
            _ => part.pattern() == whole.pattern(),
        }
}

/// The row and column of `whole` where `part` starts, if it is a rectangle within it.
fn place_in(part: Region, whole: Region) -> Option<(u64, u64)> {
    let offset = part.start().checked_sub(whole.start())?;
    let (row, column) = (offset / whole.pitch(), offset % whole.pitch());
    let fits = part.row() <= whole.row().saturating_sub(column)
        && part.rows() <= whole.rows().saturating_sub(row)
        && (part.rows() == 1 || part.pitch() == whole.pitch());
    fits.then_some((row, column))
}
