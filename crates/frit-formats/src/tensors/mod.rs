//! Tensor files: NumPy's `.npy` and `.npz`, and `.safetensors`, whole or in shards. [`gguf`] reads llama.cpp's.

pub mod gguf;
mod npy;
mod npz;
mod safetensors;
#[cfg(test)]
mod tests;
mod whole;

use std::path::Path;
use std::sync::Arc;

use frit_ir::{Context, Limits, Result, Storage, Tensor, bail, ensure};

pub use self::safetensors::{read_checkpoint, read_index};
pub use self::whole::write_whole;
use crate::file;

/// A kind of tensor file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One NumPy array, with no name.
    Npy,
    /// A zip archive of NumPy arrays.
    Npz,
    /// Hugging Face's format for weights.
    Safetensors,
}

impl Format {
    /// The format that a file name's extension stands for.
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "npy" => Some(Self::Npy),
            "npz" => Some(Self::Npz),
            "safetensors" => Some(Self::Safetensors),
            _ => None,
        }
    }

    /// The format that a file's first bytes show.
    fn sniff(head: &[u8]) -> Result<Self> {
        match head {
            _ if head.starts_with(npy::MAGIC) => Ok(Self::Npy),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Ok(Self::Npz),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            [] => bail!(Invalid, "the file is empty"),
            _ if head.starts_with(b"version https://git-lfs") => {
                bail!(Invalid, "this is a Git LFS pointer, not the file itself: run `git lfs pull`")
            }
            _ if head.trim_ascii_start().starts_with(b"<") => bail!(Invalid, "this is an HTML page, not a tensor file"),
            _ => bail!(Invalid, "this is not an .npy, .npz or .safetensors file"),
        }
    }
}

/// The named tensors in a file, in its order. The one array of an `.npy` file has the empty name.
pub fn read(path: &Path, limits: &Limits) -> Result<Vec<(String, Tensor)>> {
    Format::sniff(&file::head(path)?).context(|| path.display())?;
    from_memory(file::open(path)?, limits).context(|| path.display())
}

/// As [`read`], from a file's contents, which the tensors refer to where they can.
pub fn from_memory(storage: Arc<dyn Storage>, limits: &Limits) -> Result<Vec<(String, Tensor)>> {
    match Format::sniff(storage.bytes())? {
        Format::Npy => Ok(vec![(String::new(), npy::map(storage, limits)?)]),
        Format::Npz => npz::read(storage.bytes(), limits),
        Format::Safetensors => safetensors::read(&storage, limits),
    }
}

/// Writes named tensors to a file, whole or not at all.
pub fn write(path: &Path, format: Format, tensors: &[(&str, &Tensor)]) -> Result<()> {
    write_whole(path, |file| match format {
        Format::Npy => {
            ensure!(tensors.len() == 1, Invalid, "an .npy file holds one tensor, not {}", tensors.len());
            npy::write(file, tensors[0].1)
        }
        Format::Npz => npz::write(file, tensors),
        Format::Safetensors => safetensors::write(file, tensors),
    })
}
