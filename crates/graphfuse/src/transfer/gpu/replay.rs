//! Replaying a batch as a graph that no change has to instantiate again.
//!
//! The driver cannot change a node's kind, a 2D shape or the number of nodes. It can change a
//! kernel, and any batch can run as one kernel. So beside the fastest graph for the first entries
//! stands a graph of one kernel, which takes over whenever they change beyond the first one's reach.

use graphfuse_plan::Waves;

use super::command::{Chain, Command};
use super::program::Program;
use super::stages::Lowering;
use crate::Result;
use crate::device::Gpu;
use crate::driver::{Entered, Queue};

/// Instantiating a longer chain takes more time and memory than it wins back.
const LONGEST_CHAIN: usize = 4096;

pub(crate) struct Replay {
    one_kernel: Chain,
    fastest: Option<Chain>,
    use_fastest: bool,
    /// What `one_kernel` runs, if that is not the batch's own program.
    substitute: Option<Program>,
}

impl Replay {
    /// A graph that does what `program` does.
    pub fn new(
        gpu: &'static Gpu,
        program: &Program,
        as_one_kernel: impl FnOnce() -> Result<Program>,
    ) -> Result<Self> {
        let (mut fastest, mut substitute) = (None, None);
        let one_kernel = match &program.commands[..] {
            commands if commands.len() > LONGEST_CHAIN || program.is_quicker_as_a_node() => {
                &substitute.insert(as_one_kernel()?).commands
            }
            kernel @ [Command::Kernel { .. }] => kernel,
            commands => {
                fastest = Some(Chain::new(gpu.context, commands)?);
                let idle = Program::as_nodes(gpu, &[], &Waves::default(), Lowering::OneKernel)?;
                &substitute.insert(idle).commands
            }
        };
        Ok(Self {
            one_kernel: Chain::new(gpu.context, one_kernel)?,
            use_fastest: fastest.is_some(),
            fastest,
            substitute,
        })
    }

    /// Makes later launches do what `program` does. After an error it must be aimed again.
    pub fn aim(
        &mut self,
        entered: &Entered,
        program: &Program,
        as_one_kernel: impl FnOnce() -> Result<Program>,
    ) -> Result<()> {
        let commands = &program.commands;
        self.substitute = None;
        self.use_fastest = (self.fastest.as_mut())
            .is_some_and(|chain| chain.takes(commands) && chain.set(entered, commands).is_ok());
        if self.use_fastest {
            Ok(())
        } else if self.one_kernel.takes(commands) && !program.is_quicker_as_a_node() {
            self.one_kernel.set(entered, commands)
        } else {
            (self.one_kernel).set(entered, &self.substitute.insert(as_one_kernel()?).commands)
        }
    }

    /// The program that it was last aimed at must be alive, and its memory held.
    #[inline]
    pub fn launch(&mut self, queue: &Queue<'_>) -> Result<()> {
        let fastest = self.fastest.as_mut().filter(|_| self.use_fastest);
        fastest
            .unwrap_or(&mut self.one_kernel)
            .instance
            .launch(queue)
    }
}
