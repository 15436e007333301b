//! The paged KV cache (Kwon et al., "Efficient Memory Management for Large Language Model Serving with PagedAttention",
//! 2023): the settings, the operands and the type rules of its two primitives.
//!
//! A cache is `[pages, heads, 2, PAGE * width]` of `f32`, `f16` or `bf16`. For each head, a page holds the values of
//! [`PAGE`] tokens as `[PAGE, width]`, and then their keys as `[width, PAGE]`. Both matmuls of attention then read whole
//! vectors. A token's *slot* is its page times [`PAGE`], plus its row there.

use std::fmt;

use crate::{Assumptions, DType, Dim, Result, Scalar, TensorType, bail, ensure, error};

/// The tokens of a page.
pub const PAGE: usize = 32;

/// What happens to each query or key on its way in: a normalization, and then RoPE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct HeadTransform {
    /// If set, each head is RMS-normalized with this `f32` epsilon, and multiplied by a [gain](HeadOperands::gain).
    pub norm: Option<Scalar>,
    /// If set, the first elements of each head are turned in pairs by some [angles](HeadOperands::angles).
    pub rotation: Option<Pairing>,
}

/// Which two elements of a head RoPE turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pairing {
    /// Element `i` and element `i + pairs`.
    Halves,
    /// Element `2 * i` and element `2 * i + 1`.
    Neighbors,
}

/// The last inputs of a primitive that has a [`HeadTransform`].
#[derive(Clone, Copy, Debug)]
pub struct HeadOperands<T> {
    /// `f32 [width]`.
    pub gain: Option<T>,
    /// The cosines and the sines, each `f32 [tokens, pairs]`.
    pub angles: Option<[T; 2]>,
}

impl Pairing {
    /// The two elements of a pair.
    #[inline]
    pub fn elements(self, pair: usize, pairs: usize) -> [usize; 2] {
        if self == Self::Halves { [pair, pair + pairs] } else { [2 * pair, 2 * pair + 1] }
    }
}

impl HeadTransform {
    /// Parts a node's inputs, or whatever else there is one of for each, into its `N` own and those of the transform.
    pub fn operands<T, const N: usize>(self, inputs: &[T]) -> Result<(&[T; N], HeadOperands<&T>)> {
        let wrong = || error!(Invalid, "a primitive of the paged cache has the wrong number of inputs");
        let (own, rest) = inputs.split_first_chunk().ok_or_else(wrong)?;
        let (gain, angles) = rest.split_at_checked(self.norm.is_some().into()).ok_or_else(wrong)?;
        let angles = match (self.rotation, angles) {
            (Some(_), [cosines, sines]) => Some([cosines, sines]),
            (None, []) => None,
            _ => return Err(wrong()),
        };
        Ok((own, HeadOperands { gain: gain.first(), angles }))
    }

    pub(crate) fn written(self, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
        let (&[cache, keys, values, slots], operands) = self.operands(inputs)?;
        for new in [keys, values] {
            ensure!(heads(new, cache, operands, assume)? == 1, Invalid, "{new} and {cache} differ in heads");
            per_token(slots, &new.shape[0], assume)?;
        }
        Ok(cache.clone())
    }

    pub(crate) fn attended(self, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
        let (&[cache, queries, table, starts, ends], operands) = self.operands(inputs)?;
        heads(queries, cache, operands, assume)?;
        ensure!(table.dtype == DType::I32 && table.rank() == 1, Invalid, "{table} is no vector of i32");
        [starts, ends].into_iter().try_for_each(|bounds| per_token(bounds, &queries.shape[0], assume))?;
        Ok(queries.clone())
    }
}

fn per_token(numbers: &TensorType, tokens: &Dim, assume: &mut Assumptions) -> Result<()> {
    ensure!(numbers.dtype == DType::I32 && numbers.rank() == 1, Invalid, "{numbers} is no vector of i32");
    assume.equal(&numbers.shape[0], tokens, "the inputs differ in their number of tokens").map(drop)
}

/// How many heads of `x` there are for each of the cache's.
fn heads(
    x: &TensorType,
    cache: &TensorType,
    HeadOperands { gain, angles }: HeadOperands<&&TensorType>,
    assume: &mut Assumptions,
) -> Result<usize> {
    let fixed = |ty: &TensorType| ty.shape.iter().skip(1).map(Dim::as_usize).collect::<Option<Vec<_>>>();
    let (Some(&[heads @ (1..), width @ (1..)]), DType::F32) = (fixed(x).as_deref(), x.dtype) else {
        bail!(Invalid, "{x} is not f32[tokens, heads, width]")
    };
    let is_float = matches!(cache.dtype, DType::F32 | DType::F16 | DType::BF16);
    let group = match fixed(cache).as_deref() {
        Some(&[held @ (1..), 2, page]) if is_float && heads % held == 0 && Some(page) == width.checked_mul(PAGE) => {
            heads / held
        }
        _ => bail!(Invalid, "{cache} is no paged cache for {x}"),
    };
    if let Some(gain) = gain {
        ensure!(**gain == TensorType::new(DType::F32, [width]), Invalid, "{gain} is no gain for {x}");
    }
    for table in angles.iter().flatten() {
        let fits = matches!(fixed(table).as_deref(), Some(&[pairs @ (1..)]) if pairs <= width / 2);
        let agree = angles.is_some_and(|[cosines, _]| fixed(cosines) == fixed(table));
        ensure!(fits && agree && table.dtype == DType::F32, Invalid, "{table} are no angles for {x}");
        assume.equal(&table.shape[0], &x.shape[0], "the inputs differ in their number of tokens")?;
    }
    Ok(group)
}

impl fmt::Display for HeadTransform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.norm.iter().try_for_each(|epsilon| write!(f, " rms_epsilon={epsilon}"))?;
        f.write_str(match self.rotation {
            None => "",
            Some(Pairing::Halves) => " rope",
            Some(Pairing::Neighbors) => " interleaved_rope",
        })
    }
}
