//! Routines on the bytes of a statically quantized model. Each rounds as the instructions that it stands for would.

use bytemuck::{Pod, Zeroable};
use frit_ir::{DType, ExprBuilder, Instr, Reg};

use super::compile::compile;
use super::idioms::{Idiom, Input};
use super::{CHUNK, Call, Routine};
use crate::axes::pieces;
use crate::math::centered;
use crate::plane::Plane;
use crate::rows::load;
use crate::simd::ByteTable;
use crate::{Isa, Simd, dispatch};

/// A code stands for `(code - zero) * scale`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Grid {
    scale: f32,
    zero: f32,
    /// What makes a code unsigned: 0x80, or zero if it is.
    flip: u32,
}

// SAFETY: it has no padding, and any bits are a value of each field.
unsafe impl Zeroable for Grid {}
// SAFETY: the same.
unsafe impl Pod for Grid {}

impl Grid {
    /// Nothing unless `zero` is a code of `dtype`, and the scale is so ordinary that codes add up to no infinity.
    pub fn new(dtype: DType, zero: f64, scale: f64) -> Option<Self> {
        let flip = [(DType::U8, 0), (DType::I8, 0x80)].into_iter().find(|(bytes, _)| *bytes == dtype)?.1;
        let fits = zero.fract() == 0.0 && (0.0..256.0).contains(&(zero + f64::from(flip)));
        (fits && (1e-30..1e30).contains(&scale)).then_some(Self { scale: scale as f32, zero: zero as f32, flip })
    }

    /// # Safety
    /// `count` codes must be readable, which are at most a vector's.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, from: *const u8, count: usize) -> S::F32 {
        // SAFETY: those are readable.
        s.mul(centered(s, unsafe { s.load_u8(from, count) }, self.zero, self.flip != 0), s.splat(self.scale))
    }

    /// Its zero point and its flip, as [`Simd::store_u8`] takes them.
    #[inline(always)]
    fn for_storing(self) -> [u8; 2] {
        [(self.zero + self.flip as f32) as u8, self.flip as u8]
    }
}

/// Where a routine's vectors go.
trait Results: Copy {
    /// # Safety
    /// `count` results must be writable, which are at most a vector's.
    unsafe fn store<S: Simd>(self, s: S, to: *mut u8, value: S::F32, count: usize);

    /// # Safety
    /// The results of four whole vectors must be writable.
    unsafe fn store_four<S: Simd>(self, s: S, to: *mut u8, values: [S::F32; 4]);
}

#[derive(Clone, Copy)]
struct Floats;

impl Results for Floats {
    #[inline(always)]
    unsafe fn store<S: Simd>(self, s: S, to: *mut u8, value: S::F32, count: usize) {
        // SAFETY: those are writable.
        unsafe { crate::rows::store(s, to.cast(), value, count) }
    }

    #[inline(always)]
    unsafe fn store_four<S: Simd>(self, s: S, to: *mut u8, values: [S::F32; 4]) {
        for (at, value) in values.into_iter().enumerate() {
            // SAFETY: four vectors are writable.
            unsafe { s.store(to.cast::<f32>().add(at * S::LANES), value) };
        }
    }
}

/// Steps are rounded to codes, with the zero point and the flip that [`Simd::store_u8`] takes.
impl Results for [u8; 2] {
    #[inline(always)]
    unsafe fn store<S: Simd>(self, s: S, to: *mut u8, value: S::F32, count: usize) {
        // SAFETY: those are writable.
        unsafe { s.store_u8(to, value, self, count) }
    }

    #[inline(always)]
    unsafe fn store_four<S: Simd>(self, s: S, to: *mut u8, values: [S::F32; 4]) {
        // SAFETY: the codes of four vectors are writable.
        unsafe { s.store_four_u8::<true>([0, 1, 2, 3].map(|at| to.wrapping_add(at * S::LANES)), values, self) }
    }
}

/// Stores what `compute` makes of the places of each vector in the first `N` inputs, and of its lanes.
///
/// # Safety
/// The output must have the call's rows and columns, in the type of the `results`.
#[inline(always)]
unsafe fn each_vector<S: Simd, const N: usize>(
    s: S,
    call: &Call<'_>,
    results: impl Results,
    compute: impl Fn([*mut u8; N], usize) -> S::F32,
) {
    let (inputs, output, columns): ([Plane; N], _, _) =
        (std::array::from_fn(|at| *call.inputs[at]), *call.output, call.columns);
    let whole = columns - columns % (4 * S::LANES);
    for row in 0..call.rows {
        let from = |column: usize| inputs.map(|input| input.at(row, column));
        // SAFETY: the row has these columns.
        unsafe {
            for column in (0..whole).step_by(4 * S::LANES) {
                let mut values = [s.zero(); 4];
                for (at, value) in values.iter_mut().enumerate() {
                    *value = compute(from(column + at * S::LANES), S::LANES);
                }
                results.store_four(s, output.at(row, column), values);
            }
            let mut column = whole;
            while column + S::LANES <= columns {
                results.store(s, output.at(row, column), compute(from(column), S::LANES), S::LANES);
                column += S::LANES;
            }
            if column < columns {
                results.store(s, output.at(row, column), compute(from(column), columns - column), columns - column);
            }
        }
    }
}

/// A routine from where its results go, and from what it makes of each vector of its first inputs. The last holds its grids.
macro_rules! on_grids {
    (|$s:ident, [$($grid:ident),+]| $results:expr, |[$($input:ident),+], $count:ident| $body:expr) => {
        |call| {
            let last = [$(stringify!($input)),+].len();
            // SAFETY: whoever runs a routine vouches for its planes, and its idiom has given it these grids.
            dispatch!(call.isa, |$s| unsafe {
                let [$($grid),+]: [Grid; _] = call.inputs[last].start.cast::<[Grid; _]>().read();
                each_vector($s, call, $results, #[inline(always)] move |[$($input),+], $count| $body);
            });
            Ok(())
        }
    };
}

pub(super) const DEQUANTIZE: Routine = on_grids!(|s, [grid]| Floats, |[codes], count| grid.load(s, codes, count));

/// The codes of the sum of two tensors of codes.
pub(super) const ADD: Routine = on_grids!(|s, [first, second, grid]| grid.for_storing(), |[a, b], count| {
    s.div(s.add(first.load(s, a, count), second.load(s, b, count)), s.splat(grid.scale))
});

pub(super) fn quantize(grid: Grid) -> Routine {
    // After a product, whose scales have taken the division along.
    if (grid.scale, grid.flip) == (1.0, 0) {
        return on_grids!(|s, [grid]| [grid.for_storing()[0], 0], |[x], count| load(s, x.cast(), count));
    }
    if grid.scale == 1.0 {
        return on_grids!(|s, [grid]| grid.for_storing(), |[x], count| without_nan(s, load(s, x.cast(), count), grid));
    }
    on_grids!(|s, [grid]| grid.for_storing(), |[x], count| {
        without_nan(s, s.div(load(s, x.cast(), count), s.splat(grid.scale)), grid)
    })
}

/// NaN has the code zero.
#[inline(always)]
fn without_nan<S: Simd>(s: S, steps: S::F32, grid: Grid) -> S::F32 {
    s.select(s.eq(steps, steps), steps, s.splat(-grid.zero))
}

/// Each byte's entry in a table.
const LOOK_UP: Routine = |call| {
    let &Call { isa, rows, columns, inputs: [&input, table, _], output: &output } = call;
    // SAFETY: whoever runs a routine vouches for its planes, and its idiom has given it a table.
    dispatch!(isa, |s| unsafe {
        let (table, whole) = (&*table.start.cast::<ByteTable>(), if input.column == 0 { 0 } else { columns / 32 * 32 });
        for row in 0..rows {
            for column in (0..whole).step_by(32) {
                let found = s.translate(table, input.at(row, column).cast::<[u8; 32]>().read());
                output.at(row, column).cast::<[u8; 32]>().write(found);
            }
            (whole..columns).for_each(|column| *output.at(row, column) = table.get(*input.at(row, column)));
        }
    });
    Ok(())
};

/// What a value depends on, apart from numbers.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Nothing,
    Byte(Reg),
    More,
}

/// Finds the bytes that are a function of one other, such as an activation between two quantizations.
pub(super) struct Tables<'a> {
    isa: Isa,
    instrs: &'a [(Instr, DType)],
    sources: Vec<Source>,
}

impl<'a> Tables<'a> {
    pub fn new(isa: Isa, instrs: &'a [(Instr, DType)]) -> Self {
        let mut sources: Vec<Source> = Vec::with_capacity(instrs.len());
        for (at, &(instr, dtype)) in instrs.iter().enumerate() {
            let own = if matches!(instr, Instr::Arg(_)) { Source::More } else { Source::Nothing };
            let joined = instr.operands().map(|reg| sources[reg.index()]).fold(own, |a, b| match (a, b) {
                (Source::Nothing, other) | (other, Source::Nothing) => other,
                _ if a == b => a,
                _ => Source::More,
            });
            sources.push(if joined == Source::More && is_byte(dtype) { Source::Byte(Reg(at as u32)) } else { joined });
        }
        Self { isa, instrs, sources }
    }

    /// The lookup that gives the result of instruction `at`, if the way to it leads through floats.
    pub fn idiom(&self, at: usize) -> Option<Idiom> {
        let Source::Byte(source) = self.sources[at] else { return None };
        is_byte(self.instrs[at].1).then_some(())?;
        let (mut builder, mut regs) = (ExprBuilder::default(), vec![Reg(0); at + 1]);
        for (position, &(instr, dtype)) in self.instrs[..=at].iter().enumerate() {
            if position == source.index() {
                regs[position] = builder.arg(0, dtype);
            } else if [Source::Nothing, self.sources[at]].contains(&self.sources[position]) {
                regs[position] = builder.append(instr.map_operands(|reg| regs[reg.index()]), dtype).ok()?;
            }
        }
        let function = builder.finish(regs[at]);
        function.instrs().iter().any(|(_, dtype)| dtype.is_float()).then_some(())?;

        let (program, mut bytes): (_, [u8; 256]) =
            (compile(self.isa, &function, false).ok()?, std::array::from_fn(|at| at as u8));
        for (first, count) in pieces(bytes.len(), 4 * CHUNK) {
            let plane = Plane::packed(bytes[first..].as_mut_ptr(), count, 1);
            // SAFETY: the plane has these bytes, and a program may write over its operand.
            unsafe { program.run(|_| plane, plane, 1, count) }.ok()?;
        }
        let table = Input::Data(bytemuck::bytes_of(&ByteTable::new(bytes)).to_vec());
        Some(Idiom { routine: LOOK_UP, inputs: vec![Input::Stored(source), table] })
    }
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}
