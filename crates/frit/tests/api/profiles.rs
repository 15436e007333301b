//! Profiles are stored, so every version of the format must open for good.

use frit::{Precision, Profile};

#[test]
fn a_file_of_version_1_opens() {
    let expected = Profile::default()
        .with_precision(Precision::Bf16)
        .with_threads(3)
        .with_fusion(false)
        .with_tuning(false)
        .with_memory_limit(3 << 29);
    assert_eq!(Profile::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/profiles/version1.toml")), Ok(expected));
}

#[test]
fn a_file_with_no_version_is_of_version_1() {
    assert_eq!("".parse(), Ok(Profile::default()));
    assert_eq!("memory_limit = 4096".parse(), Ok(Profile::default().with_memory_limit(4096)));
}
