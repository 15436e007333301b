//! Reads a linear layer's weights, a few neighbors of a few rows at a time. Those rows are columns of the result.
//!
//! Fetching is apart from decoding, so that a kernel can fetch before it may read anything else, and hold few registers.

use frit_compiler::View;
use frit_ir::quant::{Factors, GROUP_UNIT, Panels, UNIT};
use frit_ir::{DType, Encoding, Matrix, Result, ensure, error};

use crate::kernels::context::Context;
use crate::kernels::packed::{Packed, halves, pairs};
use crate::kernels::{Lowering, dividing, quantized};
use crate::lang::{Memory, Value};

/// The columns that a thread takes at once, which is the width of a panel.
pub const COLUMNS: usize = 4;

/// A matrix, or a stack of them.
#[derive(Clone)]
pub struct Source<'a> {
    matrix: Matrix<&'a View>,
    /// What the back end repacks its blocks into. Each expert has whole panels.
    pub panels: Option<Panels>,
    pub columns: usize,
    pub depth: usize,
    /// The neighbors that a thread takes at once.
    pub lanes: usize,
}

impl<'a> Source<'a> {
    pub fn new(matrix: Matrix<&'a View>) -> Result<Self> {
        let shape: Option<Vec<_>> = matrix.weights.shape.iter().map(frit_ir::Dim::as_usize).collect();
        let Some([experts @ .., columns, row]) = shape.as_deref() else {
            return Err(error!(Internal, "weights have an open shape"));
        };
        let depth = matrix.encoding.format().map_or(*row, |format| row / format.bytes() * format.block());
        let panels = match matrix.encoding {
            Encoding::Blocks(format) if !format.is_bare() => {
                Panels::new(format, COLUMNS, experts.iter().product::<usize>() * columns.div_ceil(COLUMNS), depth)
            }
            _ => None,
        };
        Ok(Self { matrix, panels, columns: *columns, depth, lanes: dividing(&depth.into(), GROUP_UNIT) })
    }

    pub fn view(&self) -> &'a View {
        self.matrix.weights
    }

    pub fn check(&self, l: &Lowering<'_>) -> Result<()> {
        quantized::check_layout(self.view())?;
        let fits =
            self.panels.as_ref().is_none_or(|panels| panels.bytes <= l.capabilities.range_bytes.min(u32::MAX as usize));
        ensure!(fits, Unsupported, "the weights are larger than a kernel can address");
        Ok(())
    }

    pub fn is_quantized(&self) -> bool {
        self.matrix.encoding != Encoding::Floats
    }

    pub fn name(&self) -> &'static str {
        self.matrix.encoding.format().map_or(self.view().dtype.name(), |format| format.name())
    }

    /// The panels of one expert.
    pub fn panel_count(&self) -> usize {
        self.columns.div_ceil(COLUMNS)
    }

    pub fn reader<'c, 'k>(&'c self, cx: &'c Context<'k>) -> Reader<'c, 'k> {
        let view = self.view();
        let form = match (&self.panels, self.matrix.encoding.format()) {
            (Some(panels), _) => Form::Panels(panels, [COLUMNS, 1].map(|lanes| cx.memory(view, DType::U32, lanes))),
            (None, Some(format)) => {
                let views: Vec<_> = [view].into_iter().chain(self.matrix.grid.into_iter().flatten()).cloned().collect();
                Form::Blocks(quantized::Weights::new(cx, format, &views))
            }
            _ => Form::Floats(Packed::new(cx, view, self.lanes)),
        };
        Reader { source: self, form }
    }
}

enum Form<'c, 'k> {
    /// As one word of each column, and as single words.
    Panels(&'c Panels, [Memory<'k>; 2]),
    Blocks(quantized::Weights<'c, 'k>),
    Floats(Packed<'c, 'k>),
}

pub struct Reader<'c, 'k> {
    source: &'c Source<'c>,
    form: Form<'c, 'k>,
}

/// The four bytes of a word, each less `zero`. A byte is set into a float's mantissa, which is far faster than converting it.
fn bytes(word: Value<'_>, zero: i32) -> [Value<'_>; 4] {
    [0, 1, 2, 3].map(|byte| {
        let (bits, shift) = (word >> (byte / 2 * 16), byte % 2 * 8);
        let base = (1u32 << (23 - shift)) as f32;
        (bits & (0xffu32 << shift) | base.to_bits()).bitcast(DType::F32) - (base + zero as f32)
    })
}

/// The same for bytes in two's complement.
fn signed_bytes(word: Value<'_>, zero: i32) -> [Value<'_>; 4] {
    bytes(word ^ 0x8080_8080u32, zero + 128)
}

/// The level of each of the four quants in a word.
fn look_up<'k>(quad: Value<'k>, levels: &[i8; 16]) -> [Value<'k>; 4] {
    let words = levels
        .map(|level| level as u8)
        .as_chunks()
        .0
        .iter()
        .map(|&four| quad.like(u32::from_le_bytes(four)))
        .collect::<Vec<_>>();
    [0, 8, 16, 24].map(|shift| {
        let (quant, is_clear) = (quad >> shift, |bit: u32| (quad & bit << shift).eq(0));
        let word = is_clear(8).select(is_clear(4).select(words[0], words[1]), is_clear(4).select(words[2], words[3]));
        signed_bytes(word >> ((quant & 3) * 8), 0)[0]
    })
}

impl<'k> Reader<'_, 'k> {
    /// The weights of a panel from the depth `at` on. A column beyond the last repeats that.
    pub fn fetch(&self, expert: Value<'k>, panel: Value<'k>, at: Value<'k>) -> Vec<Value<'k>> {
        let &Source { columns, depth, lanes, .. } = self.source;
        let column = |lane: usize| {
            if columns.is_multiple_of(COLUMNS) {
                panel * COLUMNS + lane
            } else {
                (panel * COLUMNS + lane).min(columns - 1)
            }
        };
        let starts = (0..COLUMNS).map(|lane| (expert * columns + column(lane)) * depth + at);
        match &self.form {
            Form::Floats(floats) => starts.flat_map(|start| floats.load(start)).collect(),
            Form::Blocks(weights) => starts.flat_map(|start| weights.read(start, lanes)).collect(),
            Form::Panels(panels, [quants, words]) => {
                let (panel, [low, high]) = (expert * self.source.panel_count() + panel, Panels::planes(panels.bits));
                // Eight weights have `bits` bytes, which are a share of a word of each plane, or two whole ones.
                let (unit, eighth) = ((panel * (depth / UNIT) + at / UNIT) * panels.bits, at % UNIT / GROUP_UNIT);
                let mut values = quants.load(unit + eighth * low / 4);
                match (low, high) {
                    (8, _) => values.extend(quants.load(unit + eighth * 2 + 1)),
                    (_, 0) => {}
                    _ => values.extend(quants.load(unit + low + eighth * high / 4)),
                }
                for Factors { dtype, span, start } in panels.scales.into_iter().chain(panels.offsets).flatten() {
                    let first = (panel * (depth / span) + at / span) * dtype.size() + start / 4;
                    values.extend((0..dtype.size()).map(|word| words.get(first + word)));
                }
                values
            }
        }
    }

    /// Each column's weights in `bf16`, two in a word, from what was fetched at that depth.
    pub fn decode_pairs(&self, at: Value<'k>, values: &[Value<'k>]) -> Vec<Vec<Value<'k>>> {
        if let Form::Floats(Packed::Pairs(_, DType::BF16)) = self.form {
            return values.chunks(values.len() / COLUMNS).map(<[_]>::to_vec).collect();
        }
        self.decode(at, values).iter().map(|weights| pairs(weights, DType::BF16)).collect()
    }

    /// Each column's weights as `f32`s, from what was fetched at that depth.
    pub fn decode(&self, at: Value<'k>, values: &[Value<'k>]) -> Vec<Vec<Value<'k>>> {
        let by_column = values.chunks(values.len() / COLUMNS);
        match &self.form {
            Form::Floats(floats) => by_column.map(|own| floats.widen(own)).collect(),
            Form::Blocks(_) => by_column.map(<[_]>::to_vec).collect(),
            Form::Panels(panels, _) => decode_panel(panels, at % UNIT / GROUP_UNIT, values),
        }
    }
}

fn decode_panel<'k>(panels: &Panels, eighth: Value<'k>, values: &[Value<'k>]) -> Vec<Vec<Value<'k>>> {
    let [low, high] = Panels::planes(panels.bits);
    let (quants, mut rest) = values.split_at(COLUMNS * if low == 8 || high > 0 { 2 } else { 1 });
    let [scales, offsets] = [panels.scales, panels.offsets].map(|factors| {
        let each = factors.into_iter().flatten().map(|Factors { dtype, .. }| -> Vec<_> {
            let words = rest.split_off(..dtype.size()).unwrap_or_default().iter();
            match dtype {
                DType::I8 => words.flat_map(|&word| signed_bytes(word, 0)).collect(),
                DType::F32 => words.map(|word| word.bitcast(DType::F32)).collect(),
                _ => words.flat_map(|&word| halves(word, dtype)).collect(),
            }
        });
        each.reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| a * b).collect())
    });
    let column = |lane: usize| {
        let plane = |word: Value<'k>, bits: usize, quad: usize| {
            word >> (eighth * (2 * bits) % 8) >> (quad * bits) & (((1u32 << bits) - 1) * 0x0101_0101)
        };
        let levels = [0, 1].into_iter().flat_map(|quad| match (&panels.levels, low, high) {
            (Some(levels), ..) => look_up(plane(quants[lane], low, quad), levels),
            (None, 8, _) => signed_bytes(quants[quad * COLUMNS + lane], panels.zero),
            (None, _, 0) => bytes(plane(quants[lane], low, quad), panels.zero),
            (None, ..) => {
                bytes(plane(quants[lane], low, quad) | plane(quants[COLUMNS + lane], high, quad) << low, panels.zero)
            }
        });
        let weight = |level: Value<'k>| match (&scales, &offsets) {
            (Some(scales), Some(offsets)) => level.fma(scales[lane], offsets[lane]),
            (Some(scales), None) => level * scales[lane],
            (None, _) => level,
        };
        levels.map(weight).collect()
    };
    (0..COLUMNS).map(column).collect()
}
