//! Bodies as CUDA C.
//!
//! Addresses, constants and the number of rows are arguments, so layers and parameters of one kind share their code.

use std::collections::HashMap;
use std::fmt::Write;

use crate::body::{Access, Body, Lane, Product, Register, Step, Value};
use crate::index::Index;
use crate::launch::{Launch, RenderedBody};
use crate::scalar::DType;

/// The widest load or store.
const VECTOR_BYTES: u64 = 16;
/// The elements that a thread has asked for at once, in a loop.
const LOADS_IN_FLIGHT: usize = 96;
const STEPS_UNROLLED: usize = 800;
const LEAST_THREADS: u32 = 128;

/// Renders a body for blocks of at least `least_block` threads.
pub fn render(body: &Body, least_block: u32) -> RenderedBody {
    let (width, together) = (body.width, body.width * body.interleaved);
    let (block, threads) = (together.max(least_block).max(LEAST_THREADS), body.threads());
    let (mut is_narrow, mut scratch_bytes) = (threads < i32::MAX as u64, 0);
    body.each(|step, _| match step {
        Step::Let(_, Value::Index(it) | Value::Within(it, _)) => is_narrow &= it.is_narrow(),
        Step::Let(at, Value::Load(it)) | Step::Store(it, at, _) => {
            is_narrow &= it.element.varying().is_narrow();
            let last =
                it.element.range().1 as u64 + it.lookup.map_or(0, |it| it.1[0] * (it.1[1] - 1));
            let end = (last + 1) * u64::from(body.registers[*at].size());
            scratch_bytes = scratch_bytes.max(end.saturating_sub(Launch::SCRATCH));
        }
        _ => {}
    });
    let (index, suffix) = if is_narrow {
        ("u32", "u")
    } else {
        ("u64", "ull")
    };
    // The first word has the rows, and above them a zero.
    let mut writer = Writer {
        body,
        block,
        suffix,
        code: String::new(),
        words: vec![body.rows],
        places: HashMap::new(),
        vectors: 0,
        early: None,
        shared: HashMap::new(),
        shared_bytes: body.product().map_or(0, |it| {
            Product::shared_bytes_for(it.inputs, it.columns, it.depth) as u32
        }),
    };
    let code = &mut writer.code;
    _ = writeln!(
        code,
        "const {index} thread = ({index})block * {block} + threadIdx.x, rows = w[0];"
    );
    *code += "const u32 zero = (w[0] >> 56) * 0x01010101;\n";
    let rows = body.interleaved;
    _ = match width {
        1 => writeln!(code, "const {index} row = thread;"),
        // A thread beyond the last row still takes part in the block's barriers.
        _ => writeln!(
            code,
            "const {index} own = thread / {together} * {rows} + thread % {rows}, lane = thread / {rows} % {width};\n\
             const bool is_live = own < rows;\nconst {index} row = is_live ? own : rows - 1;"
        ),
    };
    let tile = body.product().map(|it| (tile_of(it), writer.weights(it)));
    let code = &mut writer.code;
    if let Some((tile, weights)) = &tile {
        _ = writeln!(code, "{tile}::prefetch({weights});");
    }
    *code += "wait_for_earlier_kernels();\n";
    if width == 1 {
        *code += "if (row >= rows) return;\n";
    }
    if let Some((tile, weights)) = &tile {
        _ = writeln!(code, "{tile}::fetch({weights});");
    }
    // The compiler moves no load above a barrier, where it would be under way during the wait.
    let is_early = |it: &&Step| {
        width > 1 && matches!(it, Step::Let(_, Value::Load(it)) if it.lookup.is_none())
    };
    let (early, late): (Vec<_>, Vec<_>) = body.steps.iter().partition(is_early);
    writer.steps(&[early, late].concat(), index);
    let in_scratch = writer.places.iter().filter(|it| *it.0 >= Launch::SCRATCH);
    let mut in_scratch = Vec::from_iter(in_scratch.map(|it| *it.1));
    in_scratch.sort_unstable();
    RenderedBody {
        code: writer.code,
        words: writer.words,
        in_scratch,
        scratch_bytes,
        shared_bytes: writer.shared_bytes,
        threads,
        block,
    }
}

fn tile_of(it: &Product) -> String {
    let is_bfloat = it.dtype == DType::BF16;
    format!(
        "Tile<{is_bfloat}, {}, {}, {}>",
        it.inputs, it.columns, it.depth
    )
}

struct Writer<'a> {
    body: &'a Body,
    block: u32,
    suffix: &'a str,
    code: String,
    words: Vec<u64>,
    /// Of each address among the words.
    places: HashMap<u64, usize>,
    vectors: usize,
    /// Within a loop: the arrays that its loads go to, and those loads.
    early: Option<[String; 2]>,
    /// Where shared memory has the registers that other warps read.
    shared: HashMap<Register, u32>,
    shared_bytes: u32,
}

/// An access, as an aligned pointer, a part that varies, and a constant.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    pointer: u64,
    dtype: DType,
    varying: Index,
    lookup: Option<(Register, u64)>,
    offset: i64,
}

impl Writer<'_> {
    fn place(&self, access: &Access, register: Register) -> Place {
        let (pointer, dtype) = (
            access.tensor / VECTOR_BYTES * VECTOR_BYTES,
            self.body.registers[register],
        );
        Place {
            pointer,
            dtype,
            varying: access.element.varying(),
            lookup: access.lookup.map(|it| (it.0, it.1[0])),
            offset: access.element.offset - (pointer / u64::from(dtype.size())) as i64,
        }
    }

    /// Where a product's inputs go, as if that were memory at address 0.
    fn staged(&self, at: &Index, register: Register) -> Place {
        let depth = self
            .body
            .product()
            .expect("only a product has inputs")
            .depth;
        self.place(
            &Access::new(at.clone().plus(&at.quotient(depth), 8), 0),
            register,
        )
    }

    /// The place, the register and the condition, if the step writes memory.
    fn written(&self, step: &Step) -> Option<(Place, Register, Option<Register>)> {
        match step {
            Step::Store(to, it, when) => Some((self.place(to, *it), *it, *when)),
            Step::Stage(at, it, when) => Some((self.staged(at, *it), *it, *when)),
            _ => None,
        }
    }

    fn word(&mut self, pointer: u64) -> usize {
        *self.places.entry(pointer).or_insert_with(|| {
            self.words.push(pointer);
            self.words.len() - 1
        })
    }

    fn weights(&mut self, it: &Product) -> String {
        let Access {
            element, tensor, ..
        } = &it.weights;
        let first = element.clone().shifted(-(*tensor as i64 / 2)).c_text("ull");
        format!(
            "(const u16 *)w[{}] + {first}, {}ull",
            self.word(*tensor),
            it.pitch
        )
    }

    fn steps(&mut self, steps: &[&Step], index: &str) {
        let (mut loads, mut stores) = (HashMap::new(), HashMap::new());
        for step in steps {
            if let Step::Let(to, Value::Load(it)) = step {
                loads.insert(self.place(it, *to), *to);
            }
        }
        let mut last_condition = None;
        for (at, step) in steps.iter().enumerate() {
            if let Some((place, _, when)) = self.written(step) {
                // Only neighbours with one condition share a vector, since a store may not pass one that it overwrites.
                if last_condition.replace(when) != Some(when) {
                    let run = steps[at..]
                        .iter()
                        .map_while(|it| self.written(it).filter(|it| it.2 == when));
                    stores.extend(run.map(|it| (it.0, it.1)));
                }
                self.store(&place, when, &mut stores);
                continue;
            }
            last_condition = None;
            match step {
                Step::Let(to, Value::Load(it)) => self.load(&self.place(it, *to), &mut loads),
                Step::Let(to, value) => {
                    self.share(&steps[at..]);
                    let (dtype, value) =
                        (self.body.registers[*to].c_type(), self.value(*to, value));
                    _ = writeln!(self.code, "{dtype} r{to} = {value};");
                }
                Step::Set(to, from) => _ = writeln!(self.code, "r{to} = r{from};"),
                Step::Repeat(turns, steps) => self.repeat(*turns, steps, index),
                Step::Store(..) | Step::Stage(..) => unreachable!("those write memory"),
            }
        }
    }

    /// The bits of a thread's number that its lane has, and those of them in which the other thread's may differ.
    fn lane_bits(&self, lane: Lane) -> [u32; 2] {
        let (all, step) = (self.body.width - 1, self.body.interleaved);
        let changed = if lane.shift > 0 {
            all
        } else {
            (!lane.keep | lane.flip) & all
        };
        [all * step, changed * step]
    }

    /// Puts into shared memory all that the first steps ask of other warps, so that one barrier serves them.
    fn share(&mut self, steps: &[&Step]) {
        let before = self.shared_bytes;
        for step in steps {
            let &&Step::Let(_, Value::OfLane(it, lane)) = step else {
                break;
            };
            if self.lane_bits(lane)[1] >= 32 && !self.shared.contains_key(&it) {
                let (dtype, at) = (self.body.registers[it], self.shared_bytes);
                _ = writeln!(
                    self.code,
                    "(({} *)(room + {at}))[threadIdx.x] = r{it};",
                    dtype.c_type()
                );
                self.shared.insert(it, at);
                self.shared_bytes += self.block * u32::from(dtype.size());
            }
        }
        if self.shared_bytes > before {
            self.code += "__syncthreads();\n";
        }
    }

    fn of_lane(&self, it: Register, lane: Lane) -> String {
        let ([all, changed], step) = (self.lane_bits(lane), self.body.interleaved);
        let [keep, flip] = [lane.keep, lane.flip].map(|it| it.wrapping_mul(step) & all);
        let thread = format!(
            "(threadIdx.x & {}u | threadIdx.x << {} & {keep}) ^ {flip}",
            !all, lane.shift
        );
        match changed {
            ..32 if keep == all => format!("__shfl_xor_sync(~0u, r{it}, {flip})"),
            ..32 => format!("__shfl_sync(~0u, r{it}, {thread})"),
            _ => format!(
                "(({} *)(room + {}))[{thread}]",
                self.body.registers[it].c_type(),
                self.shared[&it]
            ),
        }
    }

    /// Several turns load together, since the compiler would not move a load above an earlier turn's store.
    fn repeat(&mut self, turns: u64, steps: &[Step], index: &str) {
        let is_load = |it: &&Step| matches!(it, Step::Let(_, Value::Load(_)));
        let together = (LOADS_IN_FLIGHT / steps.iter().filter(is_load).count().max(1))
            .min(STEPS_UNROLLED / steps.len().max(1));
        let together = turns.div_ceil(turns.div_ceil(together.clamp(1, 16) as u64));
        let before = std::mem::take(&mut self.code);
        self.early = Some(Default::default());
        self.steps(&Vec::from_iter(steps), index);
        let (work, [arrays, loads]) = (
            std::mem::replace(&mut self.code, before),
            self.early.take().unwrap_or_default(),
        );
        let (each, last) = (
            format!(
                "#pragma unroll\nfor (u32 at = 0; at < {together}; at++) {{\nconst {index} turn"
            ),
            turns - 1,
        );
        _ = writeln!(
            self.code,
            "#pragma unroll 1\nfor ({index} first = 0; first < {turns}; first += {together}) {{\nconst u32 TOGETHER = {together};\n{arrays}\
             {each} = {turns} % TOGETHER && first + at > {last} ? {last} : first + at;\n{loads}}}\n\
             {each} = first + at;\nif ({turns} % TOGETHER && turn > {last}) break;\n{work}}}\n}}"
        );
    }

    /// Takes the widest aligned run around `place` out of those `left`, and gives it as a C expression with its registers.
    fn take_vector(
        &mut self,
        place: &Place,
        left: &mut HashMap<Place, Register>,
    ) -> Option<(String, String, Vec<Register>)> {
        let widths = (0..5)
            .rev()
            .map(|it| 1i64 << it)
            .filter(|it| *it as u64 * u64::from(place.dtype.size()) <= VECTOR_BYTES);
        let run = |width: i64| {
            let first = place.offset - place.offset.rem_euclid(width);
            Vec::from_iter((first..first + width).map(|offset| Place {
                offset,
                ..place.clone()
            }))
        };
        let stride = place.lookup.map_or(0, |it| it.1 as i64);
        let mut runs = widths
            .filter(|&it| place.varying.moves_by(it) && stride % it == 0)
            .map(run);
        let run = runs.find(|it| it.iter().all(|it| left.contains_key(it)))?;
        let registers = Vec::from_iter(run.iter().filter_map(|it| left.remove(it)));
        let pointer = match place.pointer {
            0 => "room".into(),
            address => format!("w[{}]", self.word(address)),
        };
        let lookup = place.lookup.map_or(String::new(), |(at, stride)| {
            format!(" + r{at} * {stride}ll")
        });
        let (dtype, varying) = (place.dtype.c_type(), place.varying.c_text(self.suffix));
        let (vector, first) = (format!("Vector<{dtype}, {}>", run.len()), run[0].offset);
        // As a signed number, since a term may be subtracted.
        let signed = if place.varying.range().0 < 0 && self.suffix == "u" {
            "(i32)"
        } else {
            ""
        };
        Some((
            format!("*({vector} *)(({dtype} *){pointer}{lookup} + {signed}{varying} + {first})"),
            vector,
            registers,
        ))
    }

    fn load(&mut self, place: &Place, left: &mut HashMap<Place, Register>) {
        let Some((memory, vector, registers)) = self.take_vector(place, left) else {
            return;
        };
        self.vectors += 1;
        let name = self.vectors;
        _ = match &mut self.early {
            Some([arrays, loads]) if place.lookup.is_none() => {
                _ = writeln!(arrays, "{vector} early{name}[TOGETHER];");
                _ = writeln!(loads, "early{name}[at] = {memory};");
                writeln!(self.code, "const {vector} v{name} = early{name}[at];")
            }
            _ => writeln!(self.code, "const {vector} v{name} = {memory};"),
        };
        for (at, register) in registers.into_iter().enumerate() {
            _ = writeln!(
                self.code,
                "{} r{register} = v{}.at[{at}];",
                place.dtype.c_type(),
                self.vectors
            );
        }
    }

    fn store(
        &mut self,
        place: &Place,
        when: Option<Register>,
        left: &mut HashMap<Place, Register>,
    ) {
        let Some((memory, vector, registers)) = self.take_vector(place, left) else {
            return;
        };
        let conditions = (self.body.width > 1).then(|| "is_live".into()).into_iter();
        let conditions = Vec::from_iter(conditions.chain(when.map(|it| format!("r{it}"))));
        if !conditions.is_empty() {
            _ = write!(self.code, "if ({}) ", conditions.join(" && "));
        }
        _ = writeln!(
            self.code,
            "{memory} = {vector}{{{{{}}}}};",
            named(&registers).join(", ")
        );
    }

    fn value(&mut self, to: Register, value: &Value) -> String {
        let (types, suffix) = (&self.body.registers, self.suffix);
        let dtype = types[to].c_type();
        match value {
            Value::Load(_) => unreachable!("loads are rendered as vectors"),
            Value::Literal(it) => format!("from_bits<{dtype}>({:#x}ull)", it.bits),
            Value::Constant(it) => {
                self.words.push(it.bits);
                format!("from_bits<{dtype}>(w[{}])", self.words.len() - 1)
            }
            Value::Index(it) => it.c_text(suffix),
            Value::Within(it, count) => format!("{} < {count}{suffix}", it.c_text(suffix)),
            Value::Cast(it) => cast(types[*it], types[to], *it),
            Value::Apply(op, all) => op.c_call(types[all[0]], &named(all)),
            Value::Select([condition, then, otherwise]) => {
                format!("r{condition} ? r{then} : r{otherwise}")
            }
            Value::Fence(it) => format!("fence(r{it}, zero)"),
            Value::OfLane(it, lane) => self.of_lane(*it, *lane),
            Value::Product(it) => format!("{}::multiply()", tile_of(it)),
        }
    }
}

fn named(registers: &[Register]) -> Vec<String> {
    registers.iter().map(|it| format!("r{it}")).collect()
}

/// A 16-bit float is converted only to and from `float`.
fn cast(from: DType, to: DType, it: Register) -> String {
    use DType::*;
    match (from, to) {
        _ if from == to => format!("r{it}"),
        (F16 | BF16, _) => format!("from_{}(r{it})", from.name()),
        (_, F16 | BF16) => format!("to_{}(r{it})", to.name()),
        (Bool, _) | (_, Bool) => format!("r{it} != 0"),
        (F32 | F64, I8 | I16 | I32) => format!("to_i32(r{it})"),
        (F32 | F64, U8 | I64) => format!("to_i64(r{it})"),
        _ => format!("r{it}"),
    }
}
