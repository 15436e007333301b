use std::fs;
use std::path::Path;

use frit_ir::ensure;

use super::*;

/// A kernel whose binary is its source and a zero, and which only loads if that is so.
struct Text(String);

impl Recipe<String> for Text {
    fn source(&self) -> String {
        self.0.clone()
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        Ok(format!("{source}\0").into())
    }

    fn load(&self, binary: &[u8]) -> Result<String> {
        ensure!(binary.strip_suffix(b"\0") == Some(self.0.as_bytes()), Device, "a binary is wrong");
        Ok(self.0.clone())
    }
}

fn cache(capacity: usize, folder: Option<&Path>, identity: &str) -> KernelCache<String> {
    let disk = folder.map(|folder| DiskCache::new(folder, 4000));
    KernelCache::new(CacheOptions { capacity: capacity.try_into().unwrap(), disk }, Some(identity.to_owned()))
}

/// Fetches the kernels, and gives the hits in memory, the hits on disk and the misses so far.
fn fetch(cache: &KernelCache<String>, sources: &[&str]) -> (u64, u64, u64) {
    for source in sources {
        assert_eq!(cache.get_or_make(Signature::of(source), &Text((*source).to_owned())).unwrap(), *source);
    }
    let statistics = cache.statistics();
    (statistics.memory_hits, statistics.disk_hits, statistics.misses)
}

#[test]
fn memory_drops_what_was_used_longest_ago() {
    let cache = cache(2, None, "");
    assert_eq!(fetch(&cache, &["a", "b", "a", "c", "a"]), (2, 0, 3));
    assert_eq!(fetch(&cache, &["b"]), (2, 0, 4));
    assert_eq!((cache.statistics().evictions, cache.statistics().entries), (2, 2));
}

#[test]
fn a_second_process_compiles_nothing_unless_its_device_differs() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(fetch(&cache(9, Some(folder.path()), "old"), &["a", "b"]), (0, 0, 2));
    assert_eq!(fetch(&cache(9, Some(folder.path()), "old"), &["a", "b"]), (0, 2, 0));
    assert_eq!(fetch(&cache(9, Some(folder.path()), "new"), &["a", "b"]), (0, 0, 2));
}

#[test]
fn a_damaged_file_is_compiled_again_and_replaced() {
    let damages: [fn(&mut Vec<u8>); 4] =
        [Vec::clear, |bytes| bytes.truncate(35), |bytes| bytes[41] ^= 1, |bytes| bytes.push(0)];
    for damage in damages {
        let folder = tempfile::tempdir().unwrap();
        fetch(&cache(9, Some(folder.path()), ""), &["kernel"]);
        let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
        assert_eq!(fetch(&cache(9, Some(folder.path()), ""), &["kernel"]), (0, 0, 1));
        assert_eq!(fetch(&cache(9, Some(folder.path()), ""), &["kernel"]), (0, 1, 0));
    }
}

#[test]
fn a_folder_that_cannot_be_written_costs_only_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(fetch(&cache(9, Some(&file.path().join("below a file")), ""), &["a", "a"]), (1, 0, 1));
}

#[test]
fn writers_that_share_a_folder_keep_it_bounded_and_leave_other_files_alone() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    let sources: Vec<_> = (0..100).map(|number| format!("{number:100}")).collect();
    let sources: Vec<_> = sources.iter().map(String::as_str).collect();
    std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| fetch(&cache(1, Some(folder.path()), ""), &sources)));
    });
    fetch(&cache(1, Some(folder.path()), ""), &["last"]);
    let disk = DiskCache::new(folder.path(), 4000);
    let usage = disk.usage().unwrap();
    assert!(usage.entries > 10 && usage.bytes <= 4000, "{usage:?}");
    assert_eq!(disk.clear().unwrap(), usage);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
