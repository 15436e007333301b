//! GGUF files, by their names or by their types.

use std::path::PathBuf;

use frit_ir::{List, Result, bail};

use super::snapshot::Snapshot;

/// The type that a repository's name alone stands for, if it has several.
const USUAL_TYPE: &str = "q4_k_m";

pub(super) fn is_gguf(file: &str) -> bool {
    file.to_ascii_lowercase().ends_with(".gguf")
}

/// The stem, the number and the count in `STEM-00001-of-00003.gguf`.
fn split(file: &str) -> Option<(&str, u16, u16)> {
    let (rest, count) = file.rsplit_once('.')?.0.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-').filter(|(_, number)| number.len() == 5 && count.len() == 5)?;
    Some((stem, number.parse().ok()?, count.parse().ok()?))
}

/// Downloads a file, with the other parts if it is the first of several.
pub(super) fn by_name(snapshot: &Snapshot<'_>, file: &str) -> Result<PathBuf> {
    let path = snapshot.file(file)?;
    if let Some((stem, 1, count)) = split(file) {
        let extension = &file[file.len() - ".gguf".len()..];
        (2..=count)
            .try_for_each(|part| snapshot.file(&format!("{stem}-{part:05}-of-{count:05}{extension}")).map(drop))?;
    }
    Ok(path)
}

/// The files among which a model of this type is, in lower case. A projector for pictures is no model.
fn of_type<'a>(files: &'a [String], kind: Option<&str>) -> Vec<&'a String> {
    let fits = |file: &&String| {
        let name = file.to_ascii_lowercase();
        let (stem, part, _) = split(&name).unwrap_or((&name[..name.len() - ".gguf".len()], 1, 1));
        let is_of_type =
            |kind| stem.strip_suffix(kind).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']));
        part == 1 && !name.contains("mmproj") && kind.is_none_or(is_of_type)
    };
    let mut found: Vec<_> = files.iter().filter(fits).collect();
    // `Q4_K_M` is also how `UD-Q4_K_M` ends.
    found.sort_by_key(|file| file.len());
    found
}

/// Downloads the file of a type, or else of the usual type or the only one. With neither, a repository may have none.
pub(super) fn by_type(snapshot: &Snapshot<'_>, kind: Option<&str>) -> Result<Option<PathBuf>> {
    let kind = kind.map(str::to_ascii_lowercase);
    let note = |commit: &str| format!("{commit}.gguf.{}", kind.as_deref().unwrap_or("usual"));
    if let Some(file) = snapshot.commit().and_then(|commit| snapshot.cache.default_model(&note(commit))) {
        return by_name(snapshot, &file).map(Some);
    }
    let Some(client) = &snapshot.client else { bail!(Io, "its model is not in the cache") };
    let files = client.files(snapshot.commit(), ".gguf")?;
    let all = of_type(&files, None);
    let file = match (of_type(&files, Some(kind.as_deref().unwrap_or(USUAL_TYPE))).first(), &kind, &all[..]) {
        (Some(file), ..) | (None, None, [file]) => *file,
        (None, None, []) => return Ok(None),
        (None, None, _) => {
            bail!(Invalid, "the repository has several GGUF files, so add :TYPE or /FILE: {}", List(&all))
        }
        (None, Some(kind), _) => {
            bail!(Io, "the repository has no GGUF file of the type {kind:?}: its GGUF files are {}", List(&all))
        }
    };
    let path = by_name(snapshot, file)?;
    snapshot.commit().iter().try_for_each(|commit| snapshot.cache.set_default_model(&note(commit), file))?;
    Ok(Some(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_picks_the_first_part_of_its_own_file() {
        let files = [
            "m-UD-Q4_K_M.gguf",
            "m-Q4_K_M.gguf",
            "m-BF16.gguf",
            "mmproj-F16.gguf",
            "Q8_0/m.q8_0-00002-of-00002.gguf",
            "Q8_0/m.q8_0-00001-of-00002.gguf",
        ];
        let files = files.map(String::from);
        for (kind, expected) in
            [("q4_k_m", Some(1)), ("q8_0", Some(5)), ("bf16", Some(2)), ("f16", None), ("q4_k", None)]
        {
            assert_eq!(of_type(&files, Some(kind)).first().copied(), expected.map(|at| &files[at]), "{kind}");
        }
    }
}
