//! Requantization: rounding results to bytes while they are still in registers.

use frit_ir::{Binary, DType, Expr, Instr, Reg, Unary};

use crate::Simd;
use crate::interpreter::bounded;

/// `round(x) + zero`, as a byte. It saturates, and NaN gives zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    /// The zero point, once it is unsigned.
    zero: u8,
    /// What makes a code unsigned: 0x80, or zero if it is.
    flip: u8,
}

impl Rounding {
    /// The rounding of `value` and the instruction that gives its result, if that is all that `expr` does with it.
    pub(super) fn of(expr: &Expr, value: Reg) -> Option<(Self, Reg)> {
        let instrs = expr.instrs();
        let next = |value| super::only_reader(expr, value).map(|reg| (reg, instrs[reg.index()]));
        let (whole, (Instr::Unary(Unary::Round, _), DType::F32)) = next(value)? else { return None };
        let (level, zero) = match next(whole)? {
            (level, (sum @ Instr::Binary(Binary::Add, ..), _)) => (level, bounded(instrs, sum)?.1.to_f64()),
            _ => (whole, 0.0),
        };
        let (codes, (Instr::Cast(_), dtype @ (DType::U8 | DType::I8))) = next(level)? else { return None };
        let flip = if dtype == DType::I8 { 0x80 } else { 0 };
        let zero = zero + f64::from(flip);
        (zero == f64::from(zero as u8)).then_some((Self { zero: zero as u8, flip }, codes))
    }

    /// Writes each row's codes where `place` says. The last vector of a row has `lanes` values.
    ///
    /// # Safety
    /// Those bytes must be writable.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the values in registers")]
    pub(crate) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        s: S,
        mut values: [[S::F32; VECTORS]; ROWS],
        lanes: usize,
        place: impl Fn(usize) -> *mut u8,
    ) {
        // A store makes the lowest code of NaN, which is zero only where codes are unsigned.
        if self.flip != 0 {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    let x = values[r][v];
                    values[r][v] = s.select(s.eq(x, x), x, s.splat(128.0 - f32::from(self.zero)));
                }
            }
        }
        let codes = [self.zero, self.flip];
        // SAFETY: each row's bytes are writable.
        unsafe {
            if lanes == S::LANES {
                for four in 0..(ROWS * VECTORS).div_ceil(4) {
                    let (mut places, mut chosen) = ([std::ptr::null_mut(); 4], [s.zero(); 4]);
                    for way in 0..4 {
                        // Beyond the last vector, earlier ones are taken again, which costs next to nothing.
                        let at = 4 * four + way % (ROWS * VECTORS - 4 * four);
                        places[way] = place(at / VECTORS).wrapping_add(at % VECTORS * S::LANES);
                        chosen[way] = values[at / VECTORS][at % VECTORS];
                    }
                    match const { VECTORS.is_multiple_of(2) } {
                        true => s.store_four_u8::<true>(places, chosen, codes),
                        false => s.store_four_u8::<false>(places, chosen, codes),
                    }
                }
            } else {
                // A copy, so that this loop need not be unrolled.
                let rows = std::hint::black_box(values);
                for (r, row) in rows.iter().enumerate() {
                    for v in 0..VECTORS {
                        s.store_u8(
                            place(r).add(v * S::LANES),
                            row[v],
                            codes,
                            if v + 1 < VECTORS { S::LANES } else { lanes },
                        );
                    }
                }
            }
        }
    }
}
