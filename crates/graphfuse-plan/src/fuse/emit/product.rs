//! One tile of a product. Its block computes the inputs that it needs, while the weights are on their way.

use graphfuse_codegen::{Access, DType, Index, Product, Step, Value, Variable};

use super::places::element_of;
use super::{Emitted, Emitter, Site, Unfit};
use crate::fuse::threads::{Threads, Walk, corner};

impl Emitter<'_> {
    /// The sum at `place`, which must be the thread's own.
    pub(super) fn product(&mut self, unit: usize, place: &Index) -> Emitted {
        let statement = self.flow.statement(unit);
        let (out, weights) = (&statement.out.view, statement.operand(1));
        let Threads::Product { shape, tile } = self.threads else {
            return Err(Unfit::Unsafe);
        };
        let is_own = out.shape == shape && self.threads.elements(out.numel()).0[0].place == *place;
        if !is_own || std::mem::replace(&mut self.has_product, true) {
            return Err(Unfit::Unsafe);
        }
        let [first, column] = corner(
            &Index::variable(Variable::Row, self.out.body.rows),
            shape,
            tile,
        );
        let (depth, lanes) = (weights.view.shape[2], u64::from(Product::LANES));
        let run = if tile[0] * depth > 4 * lanes { 8 } else { 4 };
        let across = (depth / run).next_power_of_two().min(lanes);
        let walk = Walk {
            lengths: [tile[0], depth],
            lanes: [lanes / across, across],
            run,
        };
        let (turns, passes) = walk.turns(run, 1);
        self.repeat(passes, |it| {
            let (lane, mut stages) = (Index::variable(Variable::Lane, lanes), Vec::new());
            for (line, element) in turns.iter().flat_map(|turn| walk.elements(&lane, turn)) {
                let place = first
                    .clone()
                    .plus(&line, 1)
                    .clamped(shape[0])
                    .times(shape[1] as i64);
                let input = it.operand(
                    Site {
                        unit,
                        place: &place,
                        along: Some(&element.place),
                        states: &[],
                    },
                    0,
                )?;
                stages.push(Step::Stage(
                    element.place.plus(&line, depth as i64),
                    input,
                    it.all(&element.conditions),
                ));
            }
            it.scopes[usize::from(passes.is_some())]
                .steps
                .extend(stages);
            Ok(())
        })?;
        self.out.loads.entry((unit, 1)).or_default();
        let product = Product {
            weights: Access::new(element_of(out, weights, &column), weights.view.start),
            pitch: weights.view.strides[1],
            dtype: weights.dtype,
            inputs: tile[0],
            columns: tile[1],
            depth,
        };
        Ok(self.value(DType::F32, Value::Product(product)))
    }
}
