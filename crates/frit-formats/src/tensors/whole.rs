//! Writes a file so that no reader ever sees a part of it.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use frit_ir::{Context, Result, ensure};

/// Has `contents` write a temporary file beside `path`, which then takes its place. On an error, `path` is as it was.
pub fn write_whole(path: &Path, contents: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let write = || {
        // A symbolic link stays one, and its target is replaced.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        ensure!(!target.exists() || target.is_file(), Io, "it is not a regular file");
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), Io, "there is no folder {}", folder.display());
        let mut builder = tempfile::Builder::new();
        // The umask applies, as it does to any new file.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let temporary = builder.prefix(".frit-").tempfile_in(folder)?;
        let mut file = BufWriter::new(temporary.as_file());
        contents(&mut file)?;
        file.flush()?;
        drop(file);
        if let Ok(old) = fs::metadata(&target) {
            temporary.as_file().set_permissions(old.permissions())?;
        }
        temporary.as_file().sync_all()?;
        temporary.persist(&target).map_err(|error| error.error)?;
        Ok(())
    };
    write().context(|| format!("cannot write {}", path.display()))
}
