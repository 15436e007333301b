//! Damaged models must be run or refused, and never crash.
//!
//! `FRIT_MUTATION_CASES` names another folder of cases, and `FRIT_MUTATION_ROUNDS` sets the mutants for each.

#[path = "support/exercise.rs"]
mod exercise;
#[path = "support/mutate.rs"]
mod mutate;

use std::path::{Path, PathBuf};
use std::{env, fs, panic};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

#[test]
fn mutated_models_never_crash() {
    let field_cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/field-cases");
    let folder = env::var_os("FRIT_MUTATION_CASES").map_or(field_cases, PathBuf::from);
    let rounds = env::var("FRIT_MUTATION_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap());
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|case| case.unwrap().path().join("model.onnx")).collect();
    paths.retain(|path| path.exists());
    paths.sort();
    let (mut completed, mut crashes) = (0, Vec::new());
    for (case, path) in (0u64..).zip(&paths) {
        let original = fs::read(path).unwrap();
        for round in 0..rounds {
            let random = &mut SmallRng::seed_from_u64(case << 32 | round);
            let mut file = original.clone();
            (0..random.random_range(1..=3)).for_each(|_| file = mutate::mutate(&file, random));
            if round % 8 == 7 && !file.is_empty() {
                let at = random.random_range(..file.len());
                file[at] = random.random();
            }
            match panic::catch_unwind(|| exercise::exercise(&file)) {
                Ok(ran) => completed += usize::from(ran),
                Err(_) => {
                    let saved = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("mutant-{case}-{round}.onnx"));
                    fs::write(&saved, &file).unwrap();
                    crashes.push(saved);
                }
            }
        }
    }
    assert!(crashes.is_empty(), "these crash: {crashes:#?}");
    assert!(completed > 0, "no mutant got as far as running");
}
