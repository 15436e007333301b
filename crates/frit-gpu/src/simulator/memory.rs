//! What a simulated group can address, with its accesses checked.

use frit_ir::{Result, ensure, error};

use super::Allocation;
use crate::driver::Range;

/// A buffer's address has its position above this many bits of offset.
pub const OFFSET_BITS: u32 = 40;

/// The access of this many bytes at an address in the buffers, given to `access`.
pub fn in_buffer<T>(buffers: &[Range], address: u64, bytes: usize, access: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
    let (position, start) = ((address >> OFFSET_BITS) as usize, (address % (1 << OFFSET_BITS)) as usize);
    let range = buffers.get(position).filter(|range| start + bytes <= range.bytes);
    let range = range.ok_or_else(|| error!(Device, "a kernel leaves buffer {position}, at byte {start}"))?;
    Ok(access(&mut Allocation::of(&range.memory)?[range.offset + start..][..bytes]))
}

/// A workgroup's shared memory.
pub struct Shared {
    words: Vec<Word>,
    /// The barriers so far.
    pub barriers: u32,
}

/// A word, and the warps that have read and written it since a barrier, as sets of bits.
#[derive(Clone, Copy)]
struct Word {
    value: u32,
    barrier: u32,
    readers: u32,
    writers: u32,
}

impl Shared {
    pub fn new(words: usize) -> Self {
        Self { words: vec![Word { value: u32::MAX, barrier: 0, readers: 0, writers: 0 }; words], barriers: 0 }
    }

    fn word(&mut self, index: usize) -> Result<&mut Word> {
        let word = self.words.get_mut(index).ok_or_else(|| error!(Device, "a kernel leaves shared memory"))?;
        if word.barrier != self.barriers {
            *word = Word { barrier: self.barriers, readers: 0, writers: 0, ..*word };
        }
        Ok(word)
    }

    pub fn read(&mut self, warp: usize, index: usize) -> Result<u32> {
        let word = self.word(index)?;
        ensure!(word.writers & !(1 << warp) == 0, Device, "shared word {index} is read while another warp writes it");
        word.readers |= 1 << warp;
        Ok(word.value)
    }

    /// A write by a bulk copy. Its order is an mbarrier's business, so the word's earlier uses are forgotten.
    pub fn land(&mut self, index: usize, value: u32) -> Result<()> {
        self.word(index).map(|word| *word = Word { value, readers: 0, writers: 0, ..*word })
    }

    pub fn write(&mut self, warp: usize, index: usize, value: u32) -> Result<()> {
        let word = self.word(index)?;
        let others = word.readers | if word.value == value { 0 } else { word.writers };
        ensure!(others & !(1 << warp) == 0, Device, "shared word {index} is written while another warp uses it");
        (word.value, word.writers) = (value, word.writers | 1 << warp);
        Ok(())
    }
}
