//! Attention for a prompt. Its pages are copied out in their order, which costs little beside flash attention on them.

use frit_compiler::{Step, View};
use frit_ir::{DType, Dim, Op, PAGE, Result, ZeroRows, error};

use super::{Attention, checked, locate};
use crate::kernels::{Lowering, attention, dividing};

pub fn lower(l: &mut Lowering<'_>, paged: &Attention<'_>) -> Result<()> {
    let &Attention { cache, queries, table, bounds, scale, group } = paged;
    let (tokens, heads, width) = (&queries.x.shape[0], &cache.shape[1], Dim::from(queries.width));
    let dtype = l.matrix_type().unwrap_or(cache.dtype);
    let shape = [heads.clone(), Dim::ONE, &table.shape[0] * PAGE, width.clone()];
    let [keys, values] = [(); 2].map(|()| View { dtype: DType::F32, ..l.scratch(dtype, &shape) });
    let lanes = dividing(&width, 16 / cache.dtype.size());
    let grid = [heads, &table.shape[0], &width.div_floor(lanes), &PAGE.into()];
    l.for_each("gathering pages", (&Dim::product(grid), 1), |cx, at| {
        let [head, entry, step, row] = cx.split(at, grid);
        let (page, is_valid) = checked(cx, cx.operand(table, 1).get(entry), &cache.shape[0]);
        cx.k.return_if(!is_valid);
        let (start, at) = (locate(cache, page, head), step * lanes);
        let (position, singly) = ([(0..1, head), (2..3, entry * PAGE + row), (3..4, at)], cx.operand(cache, 1));
        let key: Vec<_> =
            (0..lanes).flat_map(|lane| singly.load(start + (at + (queries.width + lane)) * PAGE + row)).collect();
        cx.operand(&keys, lanes).write(&position, &key);
        cx.operand(&values, lanes).write(&position, &cx.operand(cache, lanes).load(start + row * queries.width + at));
    })?;

    let turned = View { dtype: DType::F32, ..l.scratch(l.matrix_type().unwrap_or(DType::F32), &queries.x.shape) };
    queries.for_each_element(l, "turning queries", |cx, [token, head, at], element| {
        cx.operand(&turned, 1).write(&[(0..1, token), (1..2, head), (2..3, at)], &[element]);
    })?;

    let by_head = |view: &View| {
        let grouped = view.reshape(&[tokens.clone(), heads.clone(), group.into(), width.clone()]);
        grouped
            .map(|view| view.transpose(&[1, 2, 0, 3]))
            .ok_or_else(|| error!(Unsupported, "attention can't write this layout"))
    };
    let by_row = |bounds: &View| {
        let strides = vec![Dim::ZERO, Dim::ZERO, bounds.strides[0].clone(), Dim::ZERO];
        View { shape: vec![Dim::ONE, Dim::ONE, tokens.clone(), Dim::ONE], strides, ..bounds.clone() }
    };
    let settings = frit_ir::Attention {
        has_starts: true,
        has_ends: true,
        zero_rows: ZeroRows::Masked,
        ..frit_ir::Attention::new(scale)
    };
    let inputs = [vec![by_head(&turned)?, keys, values], bounds.map(by_row).to_vec()].concat();
    let plain = Step::new(Op::Attention(settings), inputs, vec![by_head(&l.step.outputs[0])?]);
    l.finish_as(&plain, |l| attention::attention(l, settings))
}
