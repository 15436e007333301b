//! Writing keys and values to their slots.

use frit_ir::{HeadTransform, PAGE};
use half::bf16;

use super::{Cache, Heads, Transform, checked};
use crate::axes::Split;
use crate::cache::LINE_WORDS;
use crate::kernel::carve;
use crate::microkernel::Storage;
use crate::{Fault, Isa, Kernel, Layout, Simd, Task, dispatch};

/// An [`Op::WritePages`](frit_ir::Op::WritePages) at one set of sizes.
#[derive(Debug)]
pub struct WritePages {
    isa: Isa,
    cache: Cache,
    tokens: usize,
    keys: Heads,
    values: Heads,
    transform: Transform,
    split: Split,
}

impl WritePages {
    /// The operands are the primitive's inputs, which have these `layouts` and contiguous last axes, and then the output.
    /// That is dense, as the cache is, and may be the cache.
    pub fn new(isa: Isa, settings: HeadTransform, storage: Storage, layouts: &[Layout], threads: usize) -> Self {
        let (cache, tokens) = (Cache::new(&layouts[0], storage), layouts[1].shape[0]);
        let (keys, values, transform) =
            (Heads::of(&layouts[1]), Heads::of(&layouts[2]), Transform::new(settings, layouts));
        let split = Split::new(cache.heads, 16 * tokens * cache.width, threads);
        Self { isa, cache, tokens, keys, values, transform, split }
    }

    fn padded_width(&self) -> usize {
        self.cache.width.next_multiple_of(LINE_WORDS)
    }

    /// Stores a head from scratch memory, with `step` elements from each to the next.
    ///
    /// # Safety
    /// `head` and `halves` must be padded to whole vectors, and `to` be writable.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, s: S, (head, halves): (*const f32, *mut u16), to: *mut u8, step: usize) {
        let width = self.cache.width;
        // SAFETY: the head and its place have `width` elements, and scratch memory has whole vectors.
        unsafe {
            match self.cache.storage {
                Storage::F32 => return (0..width).for_each(|at| *to.cast::<f32>().add(at * step) = *head.add(at)),
                Storage::Bf16 => (0..width).for_each(|at| *halves.add(at) = bf16::from_f32(*head.add(at)).to_bits()),
                Storage::F16 => {
                    for at in (0..width).step_by(S::LANES) {
                        s.store_f16(halves.add(at), s.load(head.add(at)));
                    }
                }
            }
            (0..width).for_each(|at| *to.cast::<u16>().add(at * step) = *halves.add(at));
        }
    }
}

// SAFETY: each task has heads of its own, and checks the slots.
unsafe impl Kernel for WritePages {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        2 * self.padded_width() * size_of::<f32>()
    }

    fn describe(&self) -> String {
        format!("{} slots of {}", self.tokens, self.cache.storage.name())
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (cache, operands, out) = (self.cache, task.operands, task.operands[task.operands.len() - 1]);
        let ([row, halves], size) = (carve(task.scratch, [self.padded_width(); 2]), cache.storage.size());
        // SAFETY: the operands have the layouts that this was built from, each slot is checked, and the scratch memory has
        // two padded heads.
        dispatch!(self.isa, |s| unsafe {
            for head in self.split.range(task.index) {
                for start in (0..if out == operands[0] { 0 } else { cache.pages }).map(|page| cache.start(page, head)) {
                    out.add(start).copy_from_nonoverlapping(operands[0].add(start), 2 * cache.half());
                }
                for token in 0..self.tokens {
                    let slot = checked(*operands[3].cast::<i32>().add(token), cache.pages * PAGE)?;
                    let page = out.add(cache.start(slot / PAGE, head));
                    row.copy_from_nonoverlapping(self.values.at(operands[2], token, head), cache.width);
                    self.store(s, (row, halves.cast()), page.add(slot % PAGE * cache.width * size), 1);
                    let key = std::slice::from_raw_parts_mut(row, cache.width);
                    self.transform.apply(&operands[4..], token, self.keys.at(operands[1], token, head), key);
                    self.store(s, (row, halves.cast()), page.add(cache.half() + slot % PAGE * size), PAGE);
                }
            }
            Ok(())
        })
    }
}
