//! Rewiring a framework's graph between the replays that its user makes.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ops::Range;
use std::time::{Duration, Instant};

use graphfuse_plan::Region;
use graphfuse_plan::graph::Kind;
use graphfuse_plan::schedule::{Allocator, Operator, Race, Turn, Verdict, Verification};
use rangemap::RangeSet;

use super::read::read;
use super::rewiring::Rewiring;
use crate::driver::{Graph, KernelCache};
use crate::mutex::Owner;
use crate::{Error, Event, Profile, Report, Result, Stream};

/// How long a replay waits for one earlier replay's time. That one may be waiting for the host.
const PATIENCE: Duration = Duration::from_secs(1);
/// A word outside this range is no address of a GPU's.
const ADDRESSES: Range<u64> = 1 << 32..1 << 57;

/// A graph of a framework's, which instantiates and launches it. Whenever a call leaves the tuner
/// [stale](Self::take_stale), the framework must instantiate it again.
pub struct Tuner {
    graph: Graph,
    rewiring: Rewiring,
    workspaces: Vec<Region>,
    /// `None` once it is over.
    race: Option<Race>,
    launches: VecDeque<([Event; 2], Duration)>,
    started: Option<(Event, Instant)>,
    has_waited_in_vain: bool,
    /// Whether the user has the graph's handle, and so may edit it.
    is_lent: bool,
    is_stale: bool,
}

impl Tuner {
    /// Each operator comes with its times on the allocator's clock. Kernels whose names start with
    /// `own_kernels` use no workspace.
    ///
    /// # Safety
    /// - As for [`CapturedGraph::from_raw`](crate::CapturedGraph::from_raw), with this as the owner.
    /// - The accesses must be true, once the allocator's temporaries and workspaces are added.
    /// - Launching the graph must be sound whenever [`tune`](Self::tune) or [`verify`](Self::verify) is called.
    #[allow(unsafe_code)]
    pub unsafe fn new(
        raw: *mut c_void,
        ordinal: u32,
        mut operators: Vec<(Operator, Range<u32>)>,
        allocator: &Allocator,
        own_kernels: &str,
    ) -> Result<Self> {
        // SAFETY: the caller promises a graph that outlives us, and each of our calls lists its nodes afresh.
        let mut graph = unsafe { Graph::borrow(raw, Owner::new(())) };
        let (mut reading, mut cache) = (read(&mut graph, true)?, KernelCache::default());
        let (nodes, plan) = (&reading.handles.nodes, &reading.input.plan);
        let in_order = operators.iter().flat_map(|it| &it.0.nodes);
        if !in_order.clone().is_sorted_by(|a, b| a < b)
            || in_order
                .last()
                .is_some_and(|&last| last as usize >= nodes.len())
            || plan.edges.iter().any(|it| it.from > it.to)
        {
            return Err(Error::other(
                "the graph's nodes are not those that were traced, in that order",
            ));
        }
        let words = |operator: &Operator| {
            let mut words = Vec::new();
            for at in operator.nodes.iter().map(|&it| it as usize) {
                if matches!(&plan.nodes[at].kind, Kind::Kernel(it) if !it.name.starts_with(own_kernels))
                {
                    let arguments = graph.arguments(nodes[at], &mut cache).ok()??;
                    let all = arguments.iter().flat_map(|it| it.windows(8).step_by(4));
                    words.extend(
                        all.map(bytemuck::pod_read_unaligned::<u64>)
                            .filter(|it| ADDRESSES.contains(it)),
                    );
                }
            }
            words.sort_unstable();
            words.dedup();
            Some(words)
        };
        let addresses = &mut reading.addresses;
        let workspaces = allocator.complete(&mut operators, words, |word| {
            addresses.allocation_around(word)
        });
        let operators = operators.into_iter().map(|it| it.0).collect();
        let mut rewiring = Rewiring::new(&mut graph, reading, operators, ordinal)?;
        rewiring.candidates = rewiring.pristine.trace.candidates();
        Ok(Self {
            race: (!rewiring.candidates.is_empty()).then(|| Race::new(rewiring.candidates.len())),
            graph,
            rewiring,
            workspaces,
            launches: VecDeque::new(),
            started: None,
            has_waited_in_vain: false,
            is_lent: false,
            is_stale: false,
        })
    }

    /// Whether replays are still being timed.
    pub fn is_tuning(&self) -> bool {
        self.race.is_some()
    }

    /// Whether the graph has changed since this was last asked, and is fit to be instantiated.
    pub fn take_stale(&mut self) -> bool {
        self.rewiring.entrant.is_some() && std::mem::take(&mut self.is_stale)
    }

    fn wire(&mut self, entrant: usize) -> Result<()> {
        if self.rewiring.entrant != Some(entrant) {
            self.refuse_if_edited()?;
            self.is_stale = true;
        }
        self.rewiring.wire(&mut self.graph, entrant)
    }

    /// New parameters void what was known of a node, and with it the edges that were removed.
    pub fn refuse_if_edited(&mut self) -> Result<()> {
        let Rewiring {
            wired, pristine, ..
        } = &mut self.rewiring;
        let has_its_shape = !self.is_lent || wired.has_its_shape(&mut self.graph)?;
        if !self.is_lent || has_its_shape && wired.has_its_parameters(&mut self.graph, pristine)? {
            return Ok(());
        }
        self.race = None;
        if has_its_shape && self.rewiring.entrant != Some(0) {
            self.is_stale = true;
            self.rewiring.wire(&mut self.graph, 0)?;
        }
        self.rewiring.candidates.clear();
        Err(Error::invalid(
            "the graph was edited through its handle, so its operators' accesses are no longer known",
            "capture a graph that you edit with PyTorch's own class",
        ))
    }

    /// The user gets the graph's handle: as captured, unless tuning is over.
    pub fn lend(&mut self) -> Result<()> {
        if self.is_tuning() {
            self.wire(0)?;
            self.race = Some(Race::new(self.rewiring.candidates.len()));
            self.launches.clear();
        }
        self.is_lent = true;
        Ok(())
    }

    /// Ends tuning, with the graph as it was captured.
    pub fn give_up(&mut self) -> Result<()> {
        self.race = None;
        self.wire(0)
    }

    /// Wires the graph for the next replay.
    pub fn prepare(&mut self) -> Result<()> {
        let Some(race) = &mut self.race else {
            return Ok(());
        };
        while let (Turn::Wait, Some(([start, end], on_host))) = (race.turn(), self.launches.front())
        {
            let began = Instant::now();
            while !end.is_reached()? {
                if self.has_waited_in_vain || began.elapsed() > PATIENCE {
                    self.has_waited_in_vain = true;
                    return self.wire(0);
                }
                std::thread::sleep(Duration::from_micros(50));
            }
            race.note(end.since(start)?.max(*on_host).as_secs_f64() * 1e6);
            self.launches.pop_front();
        }
        match race.turn() {
            Turn::Launch(entrant) => self.wire(entrant),
            turn => {
                self.race = None;
                let winner = self.rewiring.finish(turn);
                self.wire(winner)
            }
        }
    }

    /// Comes directly before the replay.
    pub fn start(&mut self, stream: &Stream) -> Result<()> {
        self.started = None;
        if let Some(Turn::Launch(entrant)) = self.race.as_ref().map(Race::turn)
            && self.rewiring.entrant == Some(entrant)
        {
            let event = stream.device().event()?;
            stream.record(&event)?;
            self.started = Some((event, Instant::now()));
        }
        Ok(())
    }

    /// Comes directly after it.
    pub fn stop(&mut self, stream: &Stream) -> Result<()> {
        if let (Some((start, began)), Some(race)) = (self.started.take(), &mut self.race) {
            let (on_host, end) = (began.elapsed(), stream.device().event()?);
            stream.record(&end)?;
            self.launches.push_back(([start, end], on_host));
            race.start();
        }
        Ok(())
    }

    /// Times clones of the graph, and leaves the allocator's memory as it was.
    pub fn tune(&mut self, allocator: &Allocator) -> Result<()> {
        self.refuse_if_edited()?;
        let winner = self.rewiring.race(&allocator.segments)?;
        self.race = None;
        self.wire(winner)
    }

    /// The entrant that runs, or the likeliest one to.
    fn favourite(&self) -> usize {
        self.rewiring
            .entrant
            .filter(|_| !self.is_tuning())
            .unwrap_or(1)
    }

    /// After a wrong edge, the graph runs as it was captured.
    pub fn verify(&mut self, allocator: &Allocator) -> Result<Verification> {
        self.refuse_if_edited()?;
        let span = |it: &Region| it.start()..it.end();
        let mut freed = RangeSet::from_iter(allocator.segments.iter().map(span));
        allocator
            .blocks
            .iter()
            .for_each(|it| freed.remove(span(it)));
        freed.extend(self.workspaces.iter().map(span));
        let verification = self
            .rewiring
            .verify(self.favourite(), &allocator.segments, freed)?;
        if verification.verdict == Verdict::WrongEdge {
            self.give_up()?;
            self.rewiring.candidates.clear();
        }
        Ok(verification)
    }

    /// What the graph holds, and what was made of it.
    pub fn report(&self) -> Report {
        self.rewiring.report(self.favourite())
    }

    /// Times each node in clones of the graph, and leaves the allocator's memory as it was.
    pub fn profile(&mut self, allocator: &Allocator) -> Result<Profile> {
        self.refuse_if_edited()?;
        self.rewiring.profile(self.favourite(), &allocator.segments)
    }

    /// A message for each two operators that race.
    pub fn races(&self) -> Vec<String> {
        graphfuse_plan::report::race_warnings(&self.rewiring.pristine.trace)
    }

    /// The blocks that kernels point into, though no operator names them.
    pub fn workspaces(&self) -> &[Region] {
        &self.workspaces
    }

    /// The trace, as tests read it.
    pub fn recording(&self) -> String {
        graphfuse_plan::trace::write(&self.rewiring.pristine.trace)
    }
}
