//! Deciding which schedule a traced graph runs under.

use std::path::PathBuf;

use graphfuse_plan::Region;
use graphfuse_plan::fuse::{self, Refusal};
use graphfuse_plan::input::Input;
use graphfuse_plan::report::{Timing, Tuning, explain_trace};
use graphfuse_plan::tune::{Candidate, Candidates, MOST_CANDIDATES, Turn, Verdict, Verification};
use rangemap::RangeSet;

use super::driver_editor::Unedited;
use super::edited::EditedGraph;
use super::fusion::{Compiler, Framework, Job};
use super::original::Original;
use super::replays::TimedReplays;
use super::traced::TracedGraph;
use crate::{Error, ErrorKind, Profile, Report, Result, Stream};

/// Edits a graph that its owner instantiates and launches. Whenever a call leaves the instance
/// [stale](Self::take_stale), the owner must make it anew.
///
/// Schedules are numbered as by the autotuner: 0 is the original, and the candidates follow.
pub struct Controller {
    graph: EditedGraph,
    original: Original,
    /// What reading the graph found. It has no plan.
    findings: Input,
    candidates: Candidates,
    /// `None` after a failed edit.
    current: Option<usize>,
    timing: Timing,
    /// Why it runs as it was captured, if that is not for its speed.
    given_up: Option<String>,
    /// The latest, with its schedule.
    profile: Option<(usize, Profile)>,
    /// While candidates are being timed.
    replays: Option<TimedReplays>,
    /// Until its candidates have joined the others.
    fusion: Option<Job>,
    refusals: Vec<(usize, Refusal)>,
    /// Why fusion has made no candidates, and whether the user is still to be warned of that.
    unfused: Option<(String, bool)>,
    /// Whether the user has the graph's handle, and so may edit it.
    is_lent: bool,
    is_stale: bool,
}

impl Controller {
    /// It has no candidates yet.
    pub fn new(traced: TracedGraph) -> Result<Self> {
        let TracedGraph {
            gpu,
            mut graph,
            reading,
            trace,
            ..
        } = traced;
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
        let mut clone = match graph.try_clone(&gpu.context.enter_relaxed()?) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => {
                return Err(error.at("the graph cannot be cloned, as none can that has allocation or conditional nodes"));
            }
            other => other?,
        };
        clone.mirror(&mut graph)?;
        let nodes = reading.handles.nodes;
        Ok(Self {
            graph: EditedGraph::new(graph, &nodes)?,
            original: Original {
                trace,
                contexts: reading.contexts,
                compiler: None,
                scratch: None,
                unedited: Unedited {
                    gpu,
                    graph: clone,
                    nodes,
                },
            },
            findings: reading.input,
            candidates: Candidates::default(),
            current: Some(0),
            timing: Timing::Guessed,
            given_up: None,
            profile: None,
            replays: None,
            fusion: None,
            refusals: Vec::new(),
            unfused: None,
            is_lent: false,
            is_stale: false,
        })
    }

    /// Makes the candidates that are worth timing. The one that runs now stays among them.
    pub fn find_candidates(&mut self) {
        let running = self.current.and_then(|it| self.candidate(it).cloned());
        let found = self.original.trace.candidates(None);
        self.current = self.current.map(|_| usize::from(running.is_some()));
        self.candidates = Candidates {
            all: Vec::from_iter(running),
            objection: found.objection,
        };
        self.candidates
            .extend(found.all.into_iter().map(|it| Ok(Some(it))));
        self.candidates.all.truncate(MOST_CANDIDATES);
        (self.profile, self.given_up) = (None, None);
    }

    /// Has `framework` run its samples, and leaves the rest to another thread. `build` tells its builds apart.
    pub fn start_fusing(&mut self, cache: Option<PathBuf>, build: &str, framework: Framework<'_>) {
        let Original {
            trace,
            unedited,
            compiler,
            ..
        } = &mut self.original;
        let samples = fuse::samples(trace);
        if samples.is_empty() {
            return;
        }
        let job = Compiler::new(unedited.gpu, cache, build).and_then(|it| {
            Job::start(
                compiler.insert(it).clone(),
                (trace.clone(), unedited),
                samples,
                framework,
            )
        });
        match job {
            Ok(job) => self.fusion = Some(job),
            Err(error) => self.unfused = Some((error.to_string(), true)),
        }
    }

    /// Waits for the candidates with generated kernels. Tuning begins anew, with those and the best of the others.
    pub fn finish_fusing(&mut self) -> Result<()> {
        self.fusion.as_ref().map_or(Ok(()), Job::poll)?;
        let fused = match self.fusion.take().map(Job::finish) {
            Some(Ok(it)) => it,
            Some(Err(error)) => {
                self.unfused = Some((error.to_string(), true));
                return Ok(());
            }
            None => return Ok(()),
        };
        let Candidates { mut all, objection } = fused.candidates;
        (self.refusals, self.candidates.objection) = (
            fused.refusals,
            objection.or(self.candidates.objection.take()),
        );
        if !all.is_empty() {
            fused
                .scratch
                .clone()
                .map_or(Ok(()), |it| self.graph.keep_alive(it))?;
            self.original.scratch = fused.scratch;
            all.extend(self.candidate(self.favourite()).cloned());
            self.switch_to(0)?;
            (self.candidates.all, self.profile, self.timing) = (all, None, Timing::Guessed);
            self.time_replays();
        }
        Ok(())
    }

    /// Why fusion has failed, once.
    pub fn take_warning(&mut self) -> Option<String> {
        let (why, is_due) = self.unfused.as_mut()?;
        std::mem::take(is_due).then(|| why.clone())
    }

    /// Makes the one candidate, if any, that is trusted without timing, and gives its number.
    pub(super) fn find_cautious(&mut self) -> usize {
        self.candidates = self.original.trace.cautious();
        self.candidates.all.len()
    }

    fn candidate(&self, number: usize) -> Option<&Candidate> {
        self.candidates.all.get(number.checked_sub(1)?)
    }

    /// Whether the graph is as it was captured.
    pub(super) fn is_original(&self) -> bool {
        self.current == Some(0)
    }

    /// After an error, the graph is as it was captured if the driver allows that.
    pub(super) fn apply(&mut self, number: usize) -> Result<()> {
        if self.current == Some(number) {
            return Ok(());
        }
        self.is_stale = true;
        let mut apply = |number| {
            let schedule = (self.candidate(number))
                .map_or_else(|| self.original.trace.original(), |it| it.schedule.clone());
            let outcome = self.graph.apply(&mut self.original, &schedule);
            self.current = outcome.is_ok().then_some(number);
            outcome
        };
        apply(number).or_else(|error| apply(0).ok().filter(|()| number == 0).ok_or(error))
    }

    /// Whether the graph has changed since this was last asked, and is fit to be instantiated.
    pub fn take_stale(&mut self) -> bool {
        self.current.is_some() && std::mem::take(&mut self.is_stale)
    }

    /// The user gets the graph's handle. With `restarts_tuning`, it is as captured unless tuning has ended.
    pub fn lend(&mut self, restarts_tuning: bool) -> Result<()> {
        if restarts_tuning && self.is_tuning() {
            self.refuse_if_edited()?;
            self.apply(0)?;
            self.time_replays();
        }
        self.is_lent = true;
        Ok(())
    }

    /// New parameters void what was known of a node, and with it the edges that were removed.
    pub fn refuse_if_edited(&mut self) -> Result<()> {
        let has_its_shape = !self.is_lent || self.graph.has_its_shape()?;
        if !self.is_lent || has_its_shape && self.graph.has_its_parameters(&mut self.original)? {
            return Ok(());
        }
        (self.replays, self.fusion) = (None, None);
        if has_its_shape {
            self.apply(0)?;
        }
        self.candidates.all.clear();
        Err(Error::invalid(
            "the graph was edited through its handle, so its operators' accesses are no longer known",
            "capture it again; edit only a graph that graphfuse does not rewire",
        ))
    }

    /// From now on each replay tries a candidate, until the fastest is known.
    pub fn time_replays(&mut self) {
        let count = self.candidates.all.len();
        self.replays = (count > 0).then(|| TimedReplays::new(count));
    }

    /// Whether a replay may still change the schedule.
    pub fn is_tuning(&self) -> bool {
        self.replays.is_some() || self.fusion.is_some()
    }

    /// Ends tuning. A schedule that has won so far stays, and else the graph is as it was captured.
    pub fn stop_tuning(&mut self, reason: &str) -> Result<()> {
        if self.replays.is_some() {
            return self.give_up(reason);
        }
        if self.fusion.take().is_some() {
            self.unfused = Some((reason.into(), false));
        }
        Ok(())
    }

    /// Ends tuning, with the graph as it was captured and no candidates.
    pub fn give_up(&mut self, reason: &str) -> Result<()> {
        (self.replays, self.fusion, self.given_up) = (None, None, Some(reason.into()));
        let outcome = self.switch_to(0);
        self.candidates.all.clear();
        outcome
    }

    fn switch_to(&mut self, number: usize) -> Result<()> {
        if self.current != Some(number) {
            self.refuse_if_edited()?;
        }
        self.apply(number)
    }

    fn follow(&mut self, turn: Turn) -> Result<()> {
        match turn {
            Turn::Launch(number) => self.switch_to(number),
            Turn::Wait => self.switch_to(0),
            Turn::Won { winner, times } => {
                (self.replays, self.timing) =
                    (None, times.map_or(Timing::Guessed, Timing::Measured));
                self.switch_to(winner)
            }
        }
    }

    /// Gives the graph the schedule for the next replay.
    pub fn prepare_replay(&mut self) -> Result<()> {
        if self.fusion.as_ref().is_some_and(Job::is_done) {
            self.finish_fusing()?;
        }
        let turn = self.replays.as_mut().map(TimedReplays::turn).transpose()?;
        turn.map_or(Ok(()), |it| self.follow(it))
    }

    /// Records the replay's start event.
    pub fn start_replay(&mut self, stream: &Stream) -> Result<()> {
        (self.replays.as_mut()).map_or(Ok(()), |it| it.start(self.current, stream))
    }

    /// Records the replay's end event.
    pub fn end_replay(&mut self, stream: &Stream) -> Result<()> {
        self.replays.as_mut().map_or(Ok(()), |it| it.end(stream))
    }

    /// Whether every rank must launch its graph as often as this one.
    pub fn may_hold_collectives(&self) -> bool {
        self.original.trace.may_hold_collectives()
    }

    /// Times clones of the graph, and keeps the fastest. `memory` holds whatever the barriers write.
    ///
    /// Launching the graph must be sound, here and in `verify` and `profile`. All put the memory back.
    pub fn tune(&mut self, memory: &[Region]) -> Result<()> {
        self.refuse_if_edited()?;
        let turn = self.original.time(&self.candidates.all, memory)?;
        self.follow(turn)
    }

    /// The schedule that runs, or the likeliest one to.
    fn favourite(&self) -> usize {
        let is_settled =
            self.replays.is_none() && (self.current != Some(0) || self.timing != Timing::Guessed);
        self.current.filter(|_| is_settled).unwrap_or(1)
    }

    /// Compares all of `memory` or, if they are given, its `live` blocks. After a wrong edge or kernel, the graph
    /// runs as it was captured.
    pub fn verify(&mut self, memory: &[Region], live: Option<&[Region]>) -> Result<Verification> {
        self.refuse_if_edited()?;
        let mut freed = RangeSet::from_iter(memory.iter().map(Region::span));
        live.unwrap_or(memory)
            .iter()
            .for_each(|it| freed.remove(it.span()));
        let workspaces = self
            .original
            .trace
            .unnamed
            .iter()
            .filter(|it| it.is_workspace);
        freed.extend(workspaces.map(|it| it.region.span()));
        let candidate = self.candidate(self.favourite()).cloned();
        let verification = self.original.verify(candidate.as_ref(), memory, freed)?;
        if matches!(
            verification.verdict,
            Verdict::WrongEdge | Verdict::WrongKernel
        ) {
            self.give_up(&verification.to_string())?;
        }
        Ok(verification)
    }

    /// Times each node in clones of the graph.
    pub fn profile(&mut self, memory: &[Region]) -> Result<Profile> {
        self.refuse_if_edited()?;
        let number = self.favourite();
        let profile = self
            .original
            .profile(self.candidate(number).cloned().as_ref(), memory)?;
        self.profile = Some((number, profile.clone()));
        Ok(profile)
    }

    /// What the graph holds, and what was made of it.
    pub fn report(&self) -> Report {
        let number = self.favourite();
        let tuning = Tuning {
            candidate: self.candidate(number),
            rejected: self.candidates.objection.as_ref(),
            given_up: self.given_up.as_deref(),
            refusals: &self.refusals,
            unfused: self.unfused.as_ref().map(|it| &*it.0),
            timing: self.timing,
        };
        let report = explain_trace(self.findings.clone(), &self.original.trace, tuning);
        match &self.profile {
            Some((profiled, profile)) if *profiled == number => report.with_profile(profile),
            _ => report,
        }
    }
}
