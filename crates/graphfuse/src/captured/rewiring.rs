//! A graph whose operators are known: its candidates, and the one that it is wired as.

use std::collections::HashMap;

use graphfuse_plan::Region;
use graphfuse_plan::graph::Place;
use graphfuse_plan::input::Input;
use graphfuse_plan::profile::with_before;
use graphfuse_plan::report::{Timing, explain_trace};
use graphfuse_plan::schedule::{
    self, Candidate, Operator, Race, Runner, Trace, Turn, Verification, Wiring,
};
use rangemap::RangeSet;

use super::read::Reading;
use super::snapshot::{Contents, Snapshot};
use super::stamps;
use super::wired::{Pristine, Wired};
use crate::driver::Graph;
use crate::{Device, Error, ErrorKind, Profile, Report, Result};

pub(super) struct Rewiring {
    pub pristine: Pristine,
    pub wired: Wired,
    /// What reading the graph found. It has no plan.
    findings: Input,
    pub candidates: Vec<Candidate>,
    /// As in a [`Race`]: 0 for the original, or one more than a candidate's index. `None` after a failed edit.
    pub entrant: Option<usize>,
    pub timing: Timing,
    /// The latest, with its entrant.
    profile: Option<(usize, Profile)>,
}

impl Rewiring {
    /// `reading` is the latest of `graph`. It has no candidates yet.
    pub fn new(
        graph: &mut Graph,
        mut reading: Reading,
        mut operators: Vec<Operator>,
        ordinal: u32,
    ) -> Result<Self> {
        for operator in &mut operators {
            let mut regions = operator
                .accesses
                .iter()
                .flat_map(|it| it.reads().iter().chain(it.writes()));
            if regions.any(|it| {
                reading.addresses.place_of(it.start()..it.end()) != Place::Device(ordinal)
            }) {
                operator.accesses = Err("it touches memory that is not its GPU's own".into());
            }
        }
        let refuse = |problem, help| Err(Error::invalid(problem, help));
        if reading.addresses.aliased {
            return refuse(
                "the graph reaches the same physical memory through two mappings",
                "use one mapping of it",
            );
        }
        if reading.contexts.is_unclear {
            return refuse(
                "the graph's kernels run in several contexts of one GPU",
                "capture each context's work in a graph of its own",
            );
        }
        let gpu = Device::open_gpu(ordinal)?;
        let mut clone = match graph.try_clone(&gpu.context.enter_relaxed()?) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => {
                return Err(error.at("the graph cannot be cloned, as none can that has allocation or conditional nodes"));
            }
            other => other?,
        };
        clone.mirror(graph)?;
        let plan = std::mem::take(&mut reading.input.plan);
        let trace = Trace::new(plan, operators, reading.addresses.allocations(), ordinal).map_err(|_| {
            Error::invalid(
                "the edges form a cycle, once the nodes that were declared together count as one",
                "declare together only nodes that no other node comes between",
            )
        })?;
        let pristine = Pristine {
            gpu,
            trace,
            contexts: reading.contexts,
            graph: clone,
            nodes: reading.handles.nodes,
        };
        Ok(Self {
            wired: Wired::new(graph, &pristine),
            pristine,
            findings: reading.input,
            candidates: Vec::new(),
            entrant: Some(0),
            timing: Timing::Guessed,
            profile: None,
        })
    }

    fn wiring(&self, entrant: usize) -> Wiring {
        let candidate = self.candidate(entrant);
        candidate.map_or_else(|| self.pristine.trace.original(), |it| it.wiring.clone())
    }

    fn candidate(&self, entrant: usize) -> Option<&Candidate> {
        self.candidates.get(entrant.checked_sub(1)?)
    }

    /// After an error, the graph is as it was captured if the driver allows that.
    pub fn wire(&mut self, graph: &mut Graph, entrant: usize) -> Result<()> {
        if self.entrant == Some(entrant) {
            return Ok(());
        }
        let mut wire = |entrant| {
            let wiring = self.wiring(entrant);
            let outcome = self
                .wired
                .rewire(graph, &mut self.pristine, &wiring)
                .map(drop);
            self.entrant = outcome.is_ok().then_some(entrant);
            outcome
        };
        wire(entrant).or_else(|error| match wire(0) {
            Ok(()) if entrant == 0 => Ok(()),
            Ok(()) => Err(error.at("the graph is left as it was captured")),
            Err(_) => Err(error.at("the graph is damaged and must be captured again, since the driver also refused to restore it")),
        })
    }

    pub fn report(&self, entrant: usize) -> Report {
        let report = explain_trace(
            self.findings.clone(),
            &self.pristine.trace,
            self.candidate(entrant),
            self.timing,
        );
        match &self.profile {
            Some((profiled, profile)) if *profiled == entrant => report.with_profile(profile),
            _ => report,
        }
    }

    /// What a run may write. `memory` holds whatever the barriers do.
    fn writes(&self, memory: &[Region]) -> Vec<Region> {
        let (mut writes, is_all) = self.pristine.trace.writes();
        writes.extend(memory.iter().filter(|_| !is_all));
        writes
    }

    /// Profiles clones of the original and of `entrant`.
    pub fn profile(&mut self, entrant: usize, memory: &[Region]) -> Result<Profile> {
        let (gpu, sources, is_rewired) = (
            self.pristine.gpu,
            self.pristine.trace.sources(),
            self.candidate(entrant).is_some(),
        );
        let profile = Snapshot::during(gpu, &self.writes(memory), |snapshot| {
            let mut profile = |entrant, before: Option<&Profile>| {
                let wiring = self.wiring(entrant);
                let (mut graph, runs) = self.pristine.wired(&wiring)?;
                let origins = runs.into_iter().zip(wiring.origins);
                let origins: HashMap<_, _> = origins
                    .flat_map(|(run, it)| run.into_iter().map(move |node| (node, it)))
                    .collect();
                let (source, launches) = (
                    |node| sources(origins[&node]),
                    stamps::LAUNCHES >> u32::from(is_rewired),
                );
                stamps::profile(
                    gpu,
                    &mut graph,
                    (source, &[]),
                    (launches, before),
                    &mut |it| snapshot.run(it),
                )
            };
            let before = is_rewired.then(|| profile(0, None)).transpose()?;
            Ok(with_before(profile(entrant, before.as_ref())?, before))
        })?;
        self.pristine
            .trace
            .set_times(profile.before().unwrap_or(&profile));
        self.profile = Some((entrant, profile.clone()));
        Ok(profile)
    }

    /// Races clones, and gives the winner. `memory` holds whatever the barriers may write.
    pub fn race(&mut self, memory: &[Region]) -> Result<usize> {
        let (mut race, mut instances) = (Race::new(self.candidates.len()), HashMap::new());
        if !self.candidates.is_empty() {
            Snapshot::during(self.pristine.gpu, &self.writes(memory), |snapshot| {
                while let Turn::Launch(entrant) = race.turn() {
                    let mut instance = match instances.remove(&entrant) {
                        Some(instance) => instance,
                        None => {
                            snapshot.instantiate(self.pristine.wired(&self.wiring(entrant))?.0)?
                        }
                    };
                    race.start();
                    race.note(snapshot.run(&mut instance)?);
                    instances.insert(entrant, instance);
                }
                Ok(())
            })?;
        }
        Ok(self.finish(race.turn()))
    }

    /// The winner, if that is the turn.
    pub fn finish(&mut self, turn: Turn) -> usize {
        let Turn::Won { winner, times } = turn else {
            return 0;
        };
        self.timing = times.map_or(Timing::Guessed, Timing::Measured);
        winner
    }

    /// Compares the declared writes and all of `memory`. The `freed` bytes are nobody's results.
    pub fn verify(
        &mut self,
        entrant: usize,
        memory: &[Region],
        freed: RangeSet<u64>,
    ) -> Result<Verification> {
        let (trace, candidate) = (
            self.pristine.trace.clone(),
            self.candidate(entrant).cloned(),
        );
        Snapshot::during(
            self.pristine.gpu,
            &[&trace.writes().0, memory].concat(),
            |snapshot| {
                let mut clones = Clones {
                    pristine: &mut self.pristine,
                    snapshot,
                    freed,
                    expected: None,
                };
                schedule::verify(&trace, candidate.as_ref(), &mut clones)
            },
        )
    }
}

struct Clones<'a> {
    pristine: &'a mut Pristine,
    snapshot: &'a Snapshot,
    freed: RangeSet<u64>,
    expected: Option<Contents>,
}

impl Runner for Clones<'_> {
    type Error = Error;

    fn expect(&mut self, wiring: &Wiring) -> Result<()> {
        self.expected = None;
        self.snapshot
            .run(&mut self.snapshot.instantiate(self.pristine.wired(wiring)?.0)?)?;
        self.expected = Some(self.snapshot.contents()?);
        Ok(())
    }

    fn differs(&mut self, wiring: &Wiring, runs: usize, with_freed: bool) -> Result<bool> {
        let (expected, nothing) = (
            self.expected.as_ref().expect("that comes first"),
            RangeSet::new(),
        );
        let ignored = if with_freed { &nothing } else { &self.freed };
        let (mut instance, mut differs) = (
            self.snapshot.instantiate(self.pristine.wired(wiring)?.0)?,
            false,
        );
        for run in 0..runs {
            match run % 2 {
                0 => self.snapshot.run(&mut instance).map(drop),
                _ => self.snapshot.run_disturbed(&mut instance),
            }?;
            differs = differs || self.snapshot.differs(expected, ignored)?;
        }
        Ok(differs)
    }
}
