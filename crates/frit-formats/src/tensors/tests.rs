use std::fs;
use std::io::{Cursor, Write};

use frit_ir::{DType, ErrorKind};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use zip::write::SimpleFileOptions;

use super::*;
use crate::file::InMemory;

const FORMATS: [Format; 3] = [Format::Npy, Format::Npz, Format::Safetensors];

fn parse(bytes: Vec<u8>) -> Result<Vec<(String, Tensor)>> {
    from_memory(InMemory::share(bytes), &Limits { memory: Some(1 << 20), ..Limits::default() })
}

fn npy_file(header: &str, elements: &[u8]) -> Vec<u8> {
    [npy::MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), elements].concat()
}

fn array(descr: &str, shape: &str, elements: &[u8]) -> Vec<u8> {
    npy_file(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"), elements)
}

fn compressed(contents: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
    archive.start_file("x.npy", options).unwrap();
    archive.write_all(contents).unwrap();
    archive.finish().unwrap().into_inner()
}

fn saved(format: Format, tensor: &Tensor) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    write(&path, format, &[("a/b", tensor)]).map(|()| fs::read(path).unwrap())
}

#[test]
fn every_type_survives_a_round_trip_or_is_refused_by_name() {
    let mut refused = 0;
    for &dtype in DType::ALL {
        for (format, shape) in FORMATS.into_iter().flat_map(|format| [(format, &[2, 3][..]), (format, &[0])]) {
            let tensor = Tensor::from_fn(dtype, shape, &Limits::default(), |at| Ok((at as i32).into())).unwrap();
            match saved(format, &tensor) {
                Ok(bytes) => {
                    let name = if format == Format::Npy { "" } else { "a/b" };
                    assert_eq!(parse(bytes).unwrap(), [(name.into(), tensor)]);
                }
                Err(error) => {
                    assert!(error.to_string().contains(&format!("has no {dtype}")), "{error}");
                    refused += 1;
                }
            }
        }
    }
    assert_eq!(refused, 2 * (11 + 11 + 4));
}

#[test]
fn arrays_are_read_as_people_save_them() {
    let one = |bytes| parse(bytes).unwrap().remove(0).1;
    let matrix = Tensor::new(&[2, 3], vec![1i16, 2, 3, 4, 5, 6]).unwrap();
    let header = r#"{"shape":(2L,3L),"fortran_order":True,"descr":">i2"}"#;
    let foreign = npy_file(header, &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6]);
    assert_eq!(one(compressed(&foreign)), matrix);
    assert_eq!(one(foreign), matrix);
    assert_eq!(one(array("'<f8'", "()", &2.5f64.to_le_bytes())), Tensor::scalar(2.5f64));
    assert_eq!(one(compressed(&array("'|b1'", "(2,)", &[0, 7]))), Tensor::vector(vec![false, true]));
}

#[test]
fn bad_files_are_called_what_they_are() {
    let whole = |format| saved(format, &Tensor::vector(vec![1f32; 100])).unwrap();
    let mut flipped = whole(Format::Npz);
    flipped[300] ^= 1;
    let cases = [
        (Vec::new(), "empty"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "Git LFS pointer"),
        (b"\n<!DOCTYPE html>".to_vec(), "HTML page"),
        (whole(Format::Npy)[..200].to_vec(), "truncated"),
        (whole(Format::Npz)[..200].to_vec(), "truncated"),
        (whole(Format::Safetensors)[..200].to_vec(), "truncated"),
        (flipped, "damaged"),
        ([npy::MAGIC, &[2, 0, 255, 255, 255, 255]].concat(), "claims to be 4294967295 bytes"),
        (array("'<f4'", "(1000000, 1000000)", &[]), "takes 4000000000000 bytes"),
        (array("'<f4'", "(4294967296, 4294967296)", &[]), "too large"),
        (array("'<f4'", "(-1,)", &[]), "no valid 'shape'"),
        (array("'|O'", "()", &[]), "pickled objects"),
        (array("[('a', '<f4')]", "()", &[]), "structured"),
        (compressed(&array("'|u1'", "(2000000,)", &vec![0; 2_000_000])), "over the memory limit"),
    ];
    for (bytes, cause) in cases {
        let error = parse(bytes).unwrap_err();
        assert!(error.to_string().contains(cause), "{error} does not say {cause}");
    }
}

#[test]
fn mutated_files_are_read_or_refused() {
    let mut random = SmallRng::seed_from_u64(1);
    let tensor = Tensor::new(&[2, 3], vec![1f32; 6]).unwrap();
    let [npy, npz, safetensors] = FORMATS.map(|format| saved(format, &tensor).unwrap());
    for original in [compressed(&npy), npy, npz, safetensors] {
        for _ in 0..1000 {
            let mut bytes = original.clone();
            for _ in 0..random.random_range(1..4) {
                bytes[random.random_range(0..original.len())] = random.random();
            }
            match parse(bytes) {
                Ok(tensors) => assert!(tensors.iter().all(|(_, tensor)| tensor.bytes().len() <= 24)),
                Err(error) => assert_ne!(error.kind(), ErrorKind::Internal),
            }
        }
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.npz");
    fs::write(&path, "old").unwrap();
    let narrow = Tensor::zeros(DType::I4, &[1], &Limits::default()).unwrap();
    write(&path, Format::Npz, &[("fine", &Tensor::scalar(1)), ("narrow", &narrow)]).unwrap_err();
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn shards_are_found_through_their_index() {
    let folder = tempfile::tempdir().unwrap();
    for (name, value) in [("a", 1), ("b", 2)] {
        write(&folder.path().join(format!("{name}.st")), Format::Safetensors, &[(name, &Tensor::scalar(value))])
            .unwrap();
    }
    let with_index = |places: &str| {
        fs::write(folder.path().join("model.safetensors.index.json"), format!(r#"{{"weight_map": {places}}}"#))
            .unwrap();
        read_checkpoint(folder.path(), &Limits::default()).map_err(|error| error.to_string())
    };
    let tensors = with_index(r#"{"a": "a.st", "b": "b.st"}"#).unwrap();
    assert_eq!(Vec::from_iter(tensors), [("a".into(), Tensor::scalar(1)), ("b".into(), Tensor::scalar(2))]);
    assert!(with_index(r#"{"a": "b.st"}"#).unwrap_err().contains("which lacks it"));
    assert!(with_index(r#"{"a": "../a.st"}"#).unwrap_err().contains("outside the checkpoint's folder"));
    assert!(with_index(r#"{"a": "c.st"}"#).unwrap_err().contains("c.st"));
}
