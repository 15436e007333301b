//! Offers a vendor's library as further candidates for a large matmul.
//!
//! The library adds a bias and a residual. Any other epilogue follows as a map.

use frit_compiler::{BufferId, View};
use frit_ir::{Binary, DType, Dim, Expr, Instr, Reg, Result, ensure, error};

use super::{Code, Lowering, is_multiple, map, stretched};
use crate::library::LibraryGemm;

/// How many of the library's suggestions are timed.
const SUGGESTIONS: usize = 3;

/// Adds what `generated` adds, and the library where it may be faster.
pub fn or_generated(l: &mut Lowering<'_>, generated: impl Fn(&mut Lowering<'_>) -> Result<()>) -> Result<()> {
    let (left, output) = (&l.step.inputs[0], &l.step.outputs[0]);
    let work = Dim::product(&output.shape) * &left.shape[left.rank() - 1];
    let Some(least) = l.capabilities.library_gemms.filter(|&least| !work.is_at_most(&least.into())) else {
        return generated(l);
    };
    l.candidates(1 + SUGGESTIONS, |l, index| match index.checked_sub(1) {
        None => generated(l),
        Some(rank) => l.choose(&work, least, |l, is_small| if is_small { Ok(()) } else { product(l, rank) }),
    })
}

/// A batch of matrices as the library takes it.
struct Matrices {
    buffer: BufferId,
    /// The offset, the pitch and the batch's stride.
    numbers: [Dim; 3],
    is_transposed: bool,
}

impl Matrices {
    /// `view` with the result's batch, if its layout suits the library at all sizes.
    fn of(l: &Lowering<'_>, view: &View) -> Option<Self> {
        let (batch, own) = (&l.step.outputs[0].shape[..view.rank() - 2], &view.shape[view.rank() - 2..]);
        let view = stretched(view, batch).reshape(&[&[Dim::product(batch)], own].concat())?;
        let is_transposed = view.strides[2] != 1;
        let (along, across) = if is_transposed { (1, 2) } else { (2, 1) };
        let numbers = [&view.offset, &view.strides[across], &view.strides[0]].map(Dim::clone);
        let fits = view.strides[along] == 1
            && view.shape[along].is_at_most(&view.strides[across])
            && numbers.iter().all(|number| is_aligned(l, &view, number));
        fits.then_some(Self { buffer: view.buffer, numbers, is_transposed })
    }

    /// The same, if its rows are dense and its elements are stored as `dtype`.
    fn of_rows(l: &Lowering<'_>, view: &View, dtype: DType) -> Option<Self> {
        Self::of(l, view).filter(|matrices| !matrices.is_transposed && l.storage(view) == dtype)
    }
}

fn is_aligned(l: &Lowering<'_>, view: &View, elements: &Dim) -> bool {
    Dim::ZERO.is_at_most(elements) && is_multiple(elements, LibraryGemm::ALIGNMENT / l.storage(view).size())
}

/// What the library adds to a matmul.
#[derive(Default)]
struct Addends {
    /// A row.
    bias: Option<View>,
    residual: Option<Matrices>,
}

impl Addends {
    /// Those that make up the whole of the step's epilogue, if any do.
    fn of(l: &Lowering<'_>, dtype: DType) -> Option<Self> {
        let (mut addends, Some(epilogue)) = (Self::default(), &l.step.epilogue) else { return Some(Self::default()) };
        let mut terms = summed_arguments(&epilogue.expr, epilogue.expr.result())?;
        terms.swap_remove(terms.iter().position(|&term| term == 0)?);
        for term in terms {
            let view = &epilogue.operands[term.checked_sub(1)?];
            let (last, others) = view.strides.split_last()?;
            let is_row = *last == 1 && others.iter().all(|stride| *stride == 0);
            if is_row && addends.bias.is_none() {
                let shape = view.shape[view.rank() - 1..].to_vec();
                addends.bias = Some(View { shape, strides: vec![Dim::ONE], ..view.clone() });
            } else if addends.residual.replace(Matrices::of_rows(l, view, dtype)?).is_some() {
                return None;
            }
        }
        Some(addends)
    }
}

/// The positions of the arguments that `reg` is the sum of, if it is that and no more than a few.
fn summed_arguments(expr: &Expr, reg: Reg) -> Option<Vec<usize>> {
    match expr.instrs()[reg.index()] {
        _ if expr.instrs().len() > 5 => None,
        (Instr::Arg(position), DType::F32) => Some(vec![position]),
        (Instr::Binary(Binary::Add, a, b), _) => {
            Some([summed_arguments(expr, a)?, summed_arguments(expr, b)?].concat())
        }
        _ => None,
    }
}

/// Adds the library's suggestion of this rank.
pub fn product(l: &mut Lowering<'_>, rank: usize) -> Result<()> {
    let (step, unsuited) = (l.step, || error!(Unsupported, "the library does not take this layout"));
    let (inputs, output, factors) = (&step.inputs, &step.outputs[0], l.storage(&step.inputs[0]));
    let is_float = inputs[0].dtype == DType::F32 && l.storage(&inputs[1]) == factors;
    ensure!(is_float, Unsupported, "the library does not take these types");
    let (left, right) = Matrices::of(l, &inputs[0]).zip(Matrices::of(l, &inputs[1])).ok_or_else(unsuited)?;

    let dtype = if l.storage(output) == factors { factors } else { DType::F32 };
    let (dtype, result, addends, partial) = match Matrices::of_rows(l, output, dtype).zip(Addends::of(l, dtype)) {
        Some((result, addends)) => (dtype, result, addends, None),
        None => {
            // The raw sums may be beyond the range of a type that holds the epilogue's results.
            let partial = l.scratch(DType::F32, &output.shape);
            let result = Matrices::of_rows(l, &partial, DType::F32).ok_or_else(unsuited)?;
            (DType::F32, result, Addends::default(), Some(partial))
        }
    };
    let bias = match addends.bias {
        Some(bias) if l.storage(&bias) != dtype || !is_aligned(l, &bias, &bias.offset) => {
            let copy = l.scratch(dtype, &bias.shape);
            map::map(l, &Expr::identity(DType::F32), &[bias], &copy)?;
            Some(copy)
        }
        bias => bias,
    };
    let kind = LibraryGemm {
        factors,
        result: dtype,
        rounds_to_tf32: factors == DType::F32 && l.matrix_type() == Some(DType::F32),
        is_left_transposed: left.is_transposed,
        is_right_transposed: right.is_transposed,
        has_bias: bias.is_some(),
        has_residual: addends.residual.is_some(),
        rank,
    };
    let workspace = l.scratch(DType::U32, &[(LibraryGemm::WORKSPACE_BYTES / 4).into()]).buffer;
    let residual = addends.residual.as_ref().unwrap_or(&result);
    let (bias, bias_offset) = bias.map_or((result.buffer, Dim::ZERO), |bias| (bias.buffer, bias.offset));
    let (batch, last) = (&output.shape[..output.rank() - 2], output.rank() - 1);
    let lengths = [&Dim::product(batch), &output.shape[last - 1], &output.shape[last], &inputs[0].shape[last]];
    let places = [&left, &right, &result, residual].into_iter().flat_map(|matrices| &matrices.numbers);
    let arguments = lengths.into_iter().chain([&bias_offset]).chain(places).cloned().collect();
    let buffers = vec![left.buffer, right.buffer, result.buffer, workspace, residual.buffer, bias];
    l.add_launch(Code::Library(kind), &format!("cuBLASLt's suggestion {}", rank + 1), Dim::ONE, (buffers, arguments));

    let Some(partial) = partial else { return Ok(()) };
    let lanes = l.row_lanes(&partial);
    l.for_each("epilogue", (&Dim::product(&partial.shape), lanes), |cx, at| {
        let sums = cx.operand(&partial, lanes).read_flat(at);
        cx.output(lanes).write_flat(at, &sums);
    })
}
