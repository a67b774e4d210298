//! Replaying a batch as a graph that no change has to instantiate again.
//!
//! The driver cannot change a node's kind, a 2D shape or the number of nodes. It can change a
//! kernel, and any batch can run as one kernel. So beside the fastest graph for the first entries
//! stands a graph of one kernel, which takes over whenever they change beyond the first one's reach.
#![allow(unsafe_code)]

use graphfuse_plan::Waves;
use graphfuse_sys::CUgraphNode;

use super::{Command, Context, Exec, Lowering, Program, Queue};
use crate::Result;

/// Instantiating a longer chain takes more time and memory than it wins back.
const LONGEST_CHAIN: usize = 4096;

pub(crate) struct Replay {
    context: &'static Context,
    one_kernel: Chain,
    fastest: Option<Chain>,
    use_fastest: bool,
    /// What `one_kernel` runs, if that is not the batch's own program.
    stand_in: Option<Program>,
}

struct Chain {
    exec: Exec,
    nodes: Vec<CUgraphNode>,
    commands: Vec<Command>,
}

impl Chain {
    fn new(context: &'static Context, commands: &[Command]) -> Result<Self> {
        let (exec, nodes) = Exec::chain(context, commands)?;
        Ok(Self {
            exec,
            nodes,
            commands: commands.to_vec(),
        })
    }

    fn takes(&self, commands: &[Command]) -> bool {
        Command::can_replace_all(commands, &self.commands)
    }

    /// After an error it runs a mixture of old and new, and must not be launched.
    fn set(&mut self, context: &Context, commands: &[Command]) -> Result<()> {
        for ((new, old), &node) in commands.iter().zip(&mut self.commands).zip(&self.nodes) {
            // SAFETY: callers are inside a submission, and the node is this instance's.
            unsafe { new.replace(context, self.exec.raw, node) }?;
            old.clone_from(new);
        }
        Ok(())
    }
}

impl Replay {
    /// A graph that does what `program` does.
    pub fn new(
        context: &'static Context,
        program: &Program,
        as_one_kernel: impl FnOnce() -> Result<Program>,
    ) -> Result<Self> {
        let (mut fastest, mut stand_in) = (None, None);
        let one_kernel = match &program.commands[..] {
            commands if commands.len() > LONGEST_CHAIN || program.is_quicker_as_a_node() => {
                &stand_in.insert(as_one_kernel()?).commands
            }
            kernel @ [Command::Kernel { .. }] => kernel,
            commands => {
                fastest = Some(Chain::new(context, commands)?);
                &stand_in
                    .insert(Program::as_nodes(
                        context,
                        &[],
                        &Waves::default(),
                        Lowering::OneKernel,
                    )?)
                    .commands
            }
        };
        let one_kernel = Chain::new(context, one_kernel)?;
        Ok(Self {
            context,
            one_kernel,
            use_fastest: fastest.is_some(),
            fastest,
            stand_in,
        })
    }

    /// Makes later launches do what `program` does. After an error it must be aimed again.
    pub fn aim(
        &mut self,
        program: &Program,
        as_one_kernel: impl FnOnce() -> Result<Program>,
    ) -> Result<()> {
        let (context, commands) = (self.context, &program.commands);
        self.stand_in = None;
        self.use_fastest = self
            .fastest
            .as_mut()
            .is_some_and(|chain| chain.takes(commands) && chain.set(context, commands).is_ok());
        if self.use_fastest {
            Ok(())
        } else if self.one_kernel.takes(commands) && !program.is_quicker_as_a_node() {
            self.one_kernel.set(context, commands)
        } else {
            self.one_kernel
                .set(context, &self.stand_in.insert(as_one_kernel()?).commands)
        }
    }

    /// # Safety
    /// The program that it was last aimed at, and its memory, must be among the submission's `uses`.
    #[inline]
    pub unsafe fn launch(&mut self, queue: &Queue) -> Result<()> {
        let chain = self
            .fastest
            .as_mut()
            .filter(|_| self.use_fastest)
            .unwrap_or(&mut self.one_kernel);
        // SAFETY: passed on to the caller. A stand-in's table is retired when it is dropped.
        unsafe { chain.exec.launch(queue) }
    }
}
