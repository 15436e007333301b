//! The kernels of the [paged KV cache](frit_ir::PAGE): writing keys and values to it, and attending to them.

mod attention;
mod write;

use frit_ir::{HeadTransform, PAGE, Pairing};

pub use self::attention::PagedAttention;
pub use self::write::WritePages;
use crate::linear::activations::normalize;
use crate::microkernel::Storage;
use crate::{Fault, Layout};

/// The sizes of a cache.
#[derive(Clone, Copy, Debug)]
struct Cache {
    pages: usize,
    heads: usize,
    width: usize,
    storage: Storage,
}

impl Cache {
    fn new(layout: &Layout, storage: Storage) -> Self {
        Self { pages: layout.shape[0], heads: layout.shape[1], width: layout.shape[3] / PAGE, storage }
    }

    /// The bytes of a head's values in one page, and so of its keys.
    fn half(self) -> usize {
        PAGE * self.width * self.storage.size()
    }

    /// The byte where a head's values start in a page. Its keys follow.
    fn start(self, page: usize, head: usize) -> usize {
        (page * self.heads + head) * 2 * self.half()
    }
}

fn checked(index: i32, bound: usize) -> Result<usize, Fault> {
    usize::try_from(index).ok().filter(|&at| at < bound).ok_or(Fault::IndexOutOfRange { index: index.into(), bound })
}

/// Where a tensor `[tokens, heads, width]` has its heads, which are contiguous.
#[derive(Clone, Copy, Debug)]
struct Heads([isize; 2]);

impl Heads {
    fn of(layout: &Layout) -> Self {
        Self([layout.strides[0], layout.strides[1]])
    }

    fn at(self, start: *mut u8, token: usize, head: usize) -> *mut f32 {
        start.cast::<f32>().wrapping_offset(token as isize * self.0[0] + head as isize * self.0[1])
    }
}

/// A [`HeadTransform`] at one set of sizes.
#[derive(Clone, Copy, Debug)]
struct Transform {
    epsilon: Option<f32>,
    /// With the number of pairs, and the elements between tokens among the cosines and among the sines.
    rotation: Option<(Pairing, usize, [isize; 2])>,
}

impl Transform {
    /// `layouts` ends with those of the transform's operands.
    fn new(settings: HeadTransform, layouts: &[Layout]) -> Self {
        let rotation = settings.rotation.zip(layouts.last_chunk());
        Self {
            epsilon: settings.norm.map(|epsilon| epsilon.to_f64() as f32),
            rotation: rotation.map(|(pairing, [cos, sin])| (pairing, cos.shape[1], [cos.strides[0], sin.strides[0]])),
        }
    }

    /// Writes one of a token's heads to `to`, transformed.
    ///
    /// # Safety
    /// `head` must have as many elements as `to`, and `operands` start with the transform's.
    #[inline(always)]
    unsafe fn apply(self, operands: &[*mut u8], token: usize, head: *const f32, to: &mut [f32]) {
        // SAFETY: the head and the gain have this width, and the angles a row for the token.
        let read = |start: *const f32, length: usize| unsafe { std::slice::from_raw_parts(start, length) };
        match self.epsilon {
            Some(epsilon) => normalize(read(head, to.len()), read(operands[0].cast(), to.len()), epsilon, to),
            None => to.copy_from_slice(read(head, to.len())),
        }
        let Some((pairing, pairs, strides)) = self.rotation else { return };
        let table = |at: usize| {
            let start = operands[usize::from(self.epsilon.is_some()) + at].cast::<f32>();
            read(start.wrapping_offset(token as isize * strides[at]), pairs)
        };
        let angles = table(0).iter().zip(table(1));
        let turn =
            |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        if pairing == Pairing::Neighbors {
            to.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([a, b], angle)| turn(a, b, angle));
        } else {
            let (first, second) = to.split_at_mut(pairs);
            first.iter_mut().zip(second).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
        }
    }
}
