//! Message passing as the ONNX importer spells it: gathers, elementwise work, then a scatter that combines.

use frit::__private::model_from_ir;
use frit::{Device, Explanation, Profile, Tensor};
use frit_ir::{Binary, DType, Dim, Graph, Op, Reduction, Result, TensorType, Unary, Value};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::{EDGES, NODES, assert_no_stored_messages, check, count, floats, indices, run};

const WIDTH: usize = 24;

fn dim(length: usize) -> Dim {
    format!("n{length}").as_str().into()
}

struct Export {
    g: Graph,
    x: Value,
    sources: Value,
    targets: Value,
}

impl Export {
    fn new() -> Result<Self> {
        let mut g = Graph::new();
        let x = g.input("x", TensorType::new(DType::F32, [dim(NODES), WIDTH.into()]))?;
        let list = g.input("list", TensorType::new(DType::I64, [2.into(), dim(EDGES)]))?;
        let mut ends = |row| g.slice(list, 0, row, 1).and_then(|ends| g.squeeze(ends, &[0]));
        Ok(Self { sources: ends(0)?, targets: ends(1)?, g, x })
    }

    /// `ScatterElements`, with the targets expanded to the shape of the updates.
    fn scatter(&mut self, base: Value, updates: Value, axis: usize, combine: Option<Reduction>) -> Result<Value> {
        let shape = self.g.shape(updates).to_vec();
        let column: Vec<_> = (0..shape.len()).map(|at| if at == axis { dim(EDGES) } else { Dim::ONE }).collect();
        let indices = self.g.reshape(self.targets, &column).and_then(|column| self.g.broadcast(column, &shape))?;
        self.g.apply(Op::ScatterElements { axis, combine }, &[base, indices, updates])
    }

    fn filled_like(&mut self, value: f32, like: Value) -> Result<Value> {
        self.g.fill(value, &self.g.ty(like).shape.clone())
    }

    /// The rows of the targets, and those of the sources.
    fn ends(&mut self) -> Result<[Value; 2]> {
        Ok([self.g.gather(self.x, self.targets, 0)?, self.g.gather(self.x, self.sources, 0)?])
    }

    /// A product by seeded weights, and a bias.
    fn linear(&mut self, x: Value, [depth, columns]: [usize; 2]) -> Result<Value> {
        let rng = &mut SmallRng::seed_from_u64(depth as u64);
        let [w, bias] =
            [depth, 1].map(|rows| self.g.constant(frit::__private::to_ir(&floats(rng, &[rows, columns])).clone()));
        let product = self.g.matmul(x, w?)?;
        self.g.binary(Binary::Add, product, bias?)
    }

    fn reduce(&mut self, messages: Value, kind: Reduction) -> Result<Value> {
        let zeros = self.g.fill(0f32, &[dim(NODES), self.g.shape(messages)[1].clone()])?;
        self.scatter(zeros, messages, 0, Some(kind))
    }

    fn inputs() -> [(String, Tensor); 2] {
        let mut rng = SmallRng::seed_from_u64(5);
        [("x".into(), floats(&mut rng, &[NODES, WIDTH])), ("list".into(), indices(&mut rng, &[2, EDGES], NODES))]
    }

    #[track_caller]
    fn check(mut self, result: Value) -> Result<Explanation> {
        self.g.output("y0", result);
        Ok(check(&model_from_ir(self.g)?, &Self::inputs()))
    }

    #[track_caller]
    fn check_fused(self, result: Value) -> Result<Explanation> {
        let explanation = self.check(result)?;
        assert_eq!(["sort_edges", "scatter", "scatter_elements"].map(|name| count(&explanation, name)), [1, 0, 0]);
        assert_no_stored_messages(&explanation, WIDTH);
        Ok(explanation)
    }
}

#[test]
fn both_scatters_reduce_into_zeros_or_an_existing_tensor() -> Result<()> {
    for kind in [Reduction::Sum, Reduction::Max, Reduction::Min] {
        for (by_elements, into_zeros) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut e = Export::new()?;
            let (from, to) = (e.g.gather(e.x, e.sources, 0)?, e.g.gather(e.x, e.targets, 0)?);
            let messages = e.g.binary(Binary::Sub, from, to).and_then(|gap| e.g.unary(Unary::Tanh, gap))?;
            let base = if into_zeros { e.filled_like(0.0, e.x)? } else { e.x };
            let result = match by_elements {
                true => e.scatter(base, messages, 0, Some(kind))?,
                false => e.g.apply(Op::Scatter { axis: 0, combine: Some(kind) }, &[base, e.targets, messages])?,
            };
            e.check_fused(result)?;
        }
    }
    Ok(())
}

#[test]
fn products_on_the_edges_move_to_the_nodes() -> Result<()> {
    for (kind, layers) in [(Reduction::Max, 1), (Reduction::Sum, 1), (Reduction::Sum, 2)] {
        let mut e = Export::new()?;
        let [to, from] = e.ends()?;
        let both = e.g.binary(Binary::Sub, from, to).and_then(|gap| e.g.concat(&[to, gap], 1))?;
        let mut messages = e.linear(both, [2 * WIDTH, 30]).and_then(|hidden| e.g.unary(Unary::Tanh, hidden))?;
        if layers == 2 {
            messages = e.linear(messages, [30, 33])?;
        }
        let result = e.reduce(messages, kind)?;
        e.check_fused(result)?;
    }
    Ok(())
}

#[test]
fn split_and_concatenated_messages_are_not_stored() -> Result<()> {
    for (splits, multiplies) in [(true, false), (true, true), (false, false)] {
        let mut e = Export::new()?;
        let [to, from] = e.ends()?;
        let both = e.g.concat(&[to, from], 1)?;
        let messages = if splits {
            let (whole, half) = if multiplies { (e.linear(both, [2 * WIDTH, 38])?, 19) } else { (from, 12) };
            let gate = e.g.slice(whole, 1, 0, half).and_then(|gate| e.g.unary(Unary::Tanh, gate))?;
            e.g.slice(whole, 1, half, half).and_then(|value| e.g.binary(Binary::Mul, gate, value))?
        } else {
            e.g.unary(Unary::Tanh, both)?
        };
        let result = e.reduce(messages, Reduction::Sum)?;
        assert_no_stored_messages(&e.check(result)?, WIDTH);
    }
    Ok(())
}

#[test]
fn a_difference_of_coordinates_is_taken_before_its_product() -> Result<()> {
    let mut e = Export::new()?;
    let far = e.g.map(&[e.x], |e, args| e.add(args[0], 65536.0))?;
    let (from, to) = (e.g.gather(far, e.sources, 0)?, e.g.gather(far, e.targets, 0)?);
    let features = e.g.gather(e.x, e.sources, 0)?;
    let both = e.g.binary(Binary::Sub, from, to).and_then(|gap| e.g.concat(&[features, gap], 1))?;
    let result = e.linear(both, [2 * WIDTH, 40]).and_then(|messages| e.reduce(messages, Reduction::Max))?;
    e.check(result).map(drop)
}

#[test]
fn a_mean_is_divided_after_a_narrowing_product() -> Result<()> {
    let mut e = Export::new()?;
    let (zeros, ones) = (e.g.fill(0f32, &[dim(NODES)])?, e.g.fill(1f32, &[dim(EDGES)])?);
    let counts = e.scatter(zeros, ones, 0, Some(Reduction::Sum))?;
    let counts = e.g.map(&[counts], |e, args| e.max(args[0], 1.0)).and_then(|counts| e.g.unsqueeze(counts, 1))?;
    let weights = floats(&mut SmallRng::seed_from_u64(1), &[200, WIDTH]);
    let weights = e.g.constant(frit::__private::to_ir(&weights).clone())?;
    let wide =
        e.g.transpose(weights, &[1, 0])
            .and_then(|up| e.g.matmul(e.x, up))
            .and_then(|wide| e.g.unary(Unary::Tanh, wide))?;
    let (zeros, messages) = (e.filled_like(0.0, wide)?, e.g.gather(wide, e.sources, 0)?);
    let mean =
        e.scatter(zeros, messages, 0, Some(Reduction::Sum)).and_then(|sums| e.g.binary(Binary::Div, sums, counts))?;
    let result = e.g.matmul(mean, weights)?;
    let last = e.check(result)?.steps.pop().unwrap();
    assert!(last.operation.starts_with("aggregate sum") && last.operation.contains("div"), "{}", last.operation);
    Ok(())
}

#[test]
fn a_reduction_that_leaves_out_the_old_value_is_one_aggregation() -> Result<()> {
    for (reset, start, kind) in [(Some(Reduction::Min), f32::MIN, Reduction::Max), (None, 0.0, Reduction::Sum)] {
        let mut e = Export::new()?;
        let messages = e.g.gather(e.x, e.sources, 0)?;
        let starts = e.filled_like(start, messages)?;
        let base = e.scatter(e.x, starts, 0, reset)?;
        let result = e.scatter(base, messages, 0, Some(kind))?;
        assert_eq!(count(&e.check_fused(result)?, "aggregate"), 1);
    }
    Ok(())
}

#[test]
fn nodes_may_lie_along_any_axis_and_rows_may_be_reshaped() -> Result<()> {
    let mut e = Export::new()?;
    let batches = e.g.reshape(e.x, &[2.into(), dim(NODES), 12.into()])?;
    let weights =
        e.g.cast(e.sources, DType::F32)
            .and_then(|weights| e.g.unary(Unary::Sqrt, weights))
            .and_then(|weights| e.g.unsqueeze(weights, 1))?;
    let messages = e.g.gather(batches, e.sources, 1).and_then(|rows| e.g.binary(Binary::Mul, rows, weights))?;
    let messages = e.g.reshape(messages, &[2.into(), dim(EDGES), 3.into(), 4.into()])?;
    let base = e.g.reshape(batches, &[2.into(), dim(NODES), 3.into(), 4.into()])?;
    let result = e.scatter(base, messages, 1, Some(Reduction::Sum))?;
    e.check_fused(result).map(drop)
}

#[test]
fn a_product_stays_a_scatter_and_the_analysis_says_why() -> Result<()> {
    let mut e = Export::new()?;
    let messages = e.g.gather(e.x, e.sources, 0)?;
    let result = e.scatter(e.x, messages, 0, Some(Reduction::Product))?;
    let explanation = e.check(result)?;
    assert_eq!(count(&explanation, "sort_edges"), 0);
    assert!(
        explanation
            .fusions
            .iter()
            .any(|fusion| fusion.declined.as_ref().is_some_and(|reason| reason.contains("no kernel")))
    );
    Ok(())
}

#[test]
fn an_end_out_of_range_is_named() -> Result<()> {
    for position in [17, EDGES + 17] {
        let mut e = Export::new()?;
        let messages = e.g.gather(e.x, e.sources, 0)?;
        let result = e.scatter(e.x, messages, 0, Some(Reduction::Sum))?;
        e.g.output("y0", result);
        let mut inputs = Export::inputs();
        let mut list = inputs[1].1.values::<i64>()?.to_vec();
        list[position] = 4321;
        inputs[1].1 = Tensor::new(&[2, EDGES], list)?;
        let message =
            run(&model_from_ir(e.g)?, Device::Cpu, Profile::default(), &inputs).map(drop).unwrap_err().to_string();
        assert!(message.contains("index 4321 is out of range for an axis of length 301"), "{message}");
    }
    Ok(())
}
