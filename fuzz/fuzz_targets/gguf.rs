//! Reads any bytes as a GGUF file, and decodes its tensors.

#![no_main]

use frit_formats::file::{self, InMemory};
use frit_formats::tensors::gguf::{self, Header};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|bytes: &[u8]| {
    let Ok(header) = Header::read(&mut &*bytes, bytes.len()) else { return };
    file::json::<serde::de::IgnoredAny>(header.metadata().unwrap().as_bytes()).unwrap();
    for (tensor, format) in gguf::read(&InMemory::share(bytes.to_vec())).unwrap().into_values() {
        assert_eq!(tensor.bytes().len(), tensor.count() * tensor.dtype().size());
        if let Some(format) = format {
            format.decode(tensor.bytes(), &mut vec![0.0; tensor.count() / format.bytes() * format.block()]);
        }
    }
});
