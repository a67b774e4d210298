//! One launch, which can go on a stream, into a graph, or in place of an instantiated node.

use graphfuse_plan::programmatic::MOST_THREADS;
use graphfuse_plan::{Op, Region, Source};

use super::kernels::BatchKernel;
use crate::Result;
use crate::device::Gpu;
use crate::driver::{
    After, Config, Context, Entered, Function, Graph, Instance, MAX_PITCH, Node, Operation, Queue,
};
use crate::stream::CpuCode;

/// A command owns no memory: whoever uses one keeps what it points at alive.
#[derive(Clone)]
pub(crate) enum Command {
    /// One of our kernels, each of which takes one struct.
    Kernel {
        function: &'static Function,
        blocks: u32,
        threads: u32,
        shared_bytes: u32,
        argument: Vec<u8>,
    },
    Fill {
        dst: Region,
        value: u32,
        element_size: u8,
    },
    Copy {
        dst: Region,
        src: Region,
    },
}

impl Command {
    /// The op as the driver's own node, if there is one for it.
    #[inline]
    pub fn plain(op: &Op) -> Option<Self> {
        let dst = op.dst();
        if dst.rows() > 1 && dst.pitch().max(op.src().map_or(0, |src| src.pitch())) > MAX_PITCH {
            return None;
        }
        match op.source() {
            Source::Memory(src) => Some(Self::Copy { dst, src }),
            Source::Value {
                element_size: 8, ..
            } => None,
            Source::Value {
                value,
                element_size,
            } => Some(Self::Fill {
                dst,
                value: value as u32,
                element_size,
            }),
        }
    }

    /// What `node` launches with these blocks and threads, if that is a batch's kernel.
    pub fn of_node(
        gpu: &Gpu,
        graph: &mut Graph,
        node: Node,
        [blocks, threads]: [u32; 2],
    ) -> Option<Self> {
        let (function, argument) =
            graph.first_argument(node, BatchKernel::loaded(gpu).map(|(_, it)| (it, it)))?;
        Some(Self::Kernel {
            function,
            blocks,
            threads,
            shared_bytes: 0,
            argument,
        })
    }

    #[inline(always)]
    pub fn operation(&self) -> Operation<'_> {
        match *self {
            Self::Kernel {
                function,
                blocks,
                threads,
                shared_bytes,
                ref argument,
            } => {
                let config = Config {
                    grid: [blocks, 1, 1],
                    block: [threads, 1, 1],
                    shared_bytes,
                    ..Config::default()
                };
                Operation::Kernel(function, config, argument)
            }
            Self::Fill {
                dst,
                value,
                element_size,
            } => Operation::Fill {
                dst,
                value,
                element_size,
            },
            Self::Copy { dst, src } => Operation::Copy { dst, src },
        }
    }

    /// The same, waiting first for the kernel before it, if this is a batch's kernel that is small enough for a chain.
    pub fn waiting(&self, gpu: &Gpu) -> Result<Option<Self>> {
        let mut waiting = self.clone();
        if let Self::Kernel {
            function,
            blocks,
            threads,
            ..
        } = &mut waiting
            && u64::from(*blocks) * u64::from(*threads) <= MOST_THREADS
            && let Some((which, _)) =
                BatchKernel::loaded(gpu).find(|it| std::ptr::eq(it.1, *function))
        {
            *function = which.waiting(gpu)?;
            return Ok(Some(waiting));
        }
        Ok(None)
    }

    /// Launches them in turn.
    #[inline]
    pub fn enqueue_all(commands: &[Self], queue: &Queue<'_>) -> Result<()> {
        (commands.iter()).try_for_each(|command| queue.enqueue(&command.operation()))
    }

    /// Adds them as a chain of nodes.
    pub fn add_all(
        commands: &[Self],
        entered: &Entered,
        graph: &mut Graph,
        after: After<'_>,
    ) -> Result<Vec<Node>> {
        let mut nodes = Vec::with_capacity(commands.len());
        for command in commands {
            let after = match &nodes[..] {
                [] => after,
                [.., last] => After::new(after.body, std::slice::from_ref(last)),
            };
            nodes.push(graph.add(entered, &command.operation(), after)?);
        }
        Ok(nodes)
    }

    /// Whether an instance may be asked to put this in place of `old`. Always ask first.
    ///
    /// Only a fill's address and value may change. Driver 580 accepts a new element size for one
    /// row, and then sometimes writes bytes of neither the old value nor the new.
    pub fn can_replace(&self, old: &Self) -> bool {
        let shape = |it: &Region| (it.row(), it.rows(), it.pitch());
        match (self, old) {
            (Self::Kernel { .. }, Self::Kernel { .. }) => true,
            (
                Self::Fill {
                    dst: new,
                    element_size: a,
                    ..
                },
                Self::Fill {
                    dst: old,
                    element_size: b,
                    ..
                },
            ) => (shape(new), a) == (shape(old), b),
            (Self::Copy { dst: new, .. }, Self::Copy { dst: old, .. }) => {
                new.rows() == 1 && old.rows() == 1
            }
            _ => false,
        }
    }

    /// Whether each of `new` [can replace](Self::can_replace) its counterpart in `old`, which has as many.
    pub fn can_replace_all(new: &[Self], old: &[Self]) -> bool {
        new.len() == old.len() && new.iter().zip(old).all(|(new, old)| new.can_replace(old))
    }
}

/// Work whose launches never change, and that the CPU can do too: a table or a block copy.
pub(crate) trait Routine: CpuCode {
    /// What messages call it.
    fn noun(&self) -> &'static str;

    /// The CPU has none. They must not run twice at once.
    fn commands(&self) -> &[Command];
}

/// An instance of commands that run one after another.
pub(crate) struct Chain {
    pub instance: Instance,
    graph: Graph,
    nodes: Vec<Node>,
    commands: Vec<Command>,
}

impl Chain {
    pub fn new(context: &'static Context, commands: &[Command]) -> Result<Self> {
        let entered = context.enter_relaxed()?;
        let mut graph = Graph::new(&entered)?;
        let nodes = Command::add_all(commands, &entered, &mut graph, After::default())?;
        let instance = Instance::new(context, &mut graph, 0)?;
        Ok(Self {
            instance,
            graph,
            nodes,
            commands: commands.to_vec(),
        })
    }

    pub fn takes(&self, commands: &[Command]) -> bool {
        Command::can_replace_all(commands, &self.commands)
    }

    /// For commands that it [takes](Self::takes). After an error it runs a mixture of old and new, and
    /// must not be launched.
    pub fn set(&mut self, entered: &Entered, commands: &[Command]) -> Result<()> {
        for ((new, old), &node) in commands.iter().zip(&mut self.commands).zip(&self.nodes) {
            (self.instance).set(entered, &mut self.graph, node, &new.operation())?;
            old.clone_from(new);
        }
        Ok(())
    }
}
