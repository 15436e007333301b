//! Zip archives of NumPy arrays, compressed or not.

use std::io::{self, Cursor, Read, Seek, Write};

use frit_ir::{Context, Error, Limits, Result, Tensor, ensure, error};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::npy;

/// The most that deflate can shrink anything.
const BEST_RATIO: u64 = 1032;

fn unreadable(error: ZipError) -> Error {
    error!(Invalid, "the .npz archive is truncated or damaged: {error}")
}

pub(super) fn read(bytes: &[u8], limits: &Limits) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(unreadable)?;
    let (mut tensors, mut total) = (Vec::new(), 0usize);
    for index in 0..archive.len() {
        limits.check_time()?;
        let mut entry = archive.by_index(index).map_err(unreadable)?;
        if entry.is_dir() {
            continue;
        }
        let file_name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = file_name.strip_suffix(".npy").unwrap_or(&file_name);
        let size = entry.size();
        total = total.saturating_add(size.try_into().unwrap_or(usize::MAX));
        let possible = total as u64 <= (bytes.len() as u64).saturating_mul(BEST_RATIO);
        ensure!(possible, Invalid, "the .npz archive is damaged: it is too small for an array of {size} bytes");
        limits.check_memory(total, "unpacking the archive")?;
        let tensor = npy::read(&mut entry, size, limits).context(|| format!("array {name:?}"))?;
        // The checksum is compared at the end of the entry.
        io::copy(&mut entry.take(size), &mut io::sink()).map_err(|error| unreadable(error.into()))?;
        tensors.push((name.to_owned(), tensor));
    }
    Ok(tensors)
}

pub(super) fn write(file: impl Write + Seek, tensors: &[(&str, &Tensor)]) -> Result<()> {
    let mut archive = ZipWriter::new(file);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for &(name, tensor) in tensors {
        archive.start_file(format!("{name}.npy"), options).map_err(io::Error::from).context(|| format!("{name:?}"))?;
        npy::write(&mut archive, tensor).context(|| format!("{name:?}"))?;
    }
    archive.finish().map_err(io::Error::from)?;
    Ok(())
}
