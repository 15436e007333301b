//! Says what a file is when it is not a whole ONNX model.

use frit_ir::{Result, bail, ensure};
use prost::encoding::{WireType, decode_key, decode_varint};

/// Names the kinds of file that people end up with in place of a model or its weights.
pub(super) fn recognize(bytes: &[u8]) -> Option<&'static str> {
    let head = bytes[..bytes.len().min(256)].to_ascii_lowercase();
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&head).trim_ascii_start();
    let has = |offset: usize, magic: &[u8]| bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    Some(match text {
        _ if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, which only stands for the real file (fetch that with `git lfs pull`)"
        }
        [b'<', b'?', b'x', b'm', b'l', ..] if !text.windows(4).any(|word| word == b"html") => "an XML document",
        [b'<', b'!' | b'?' | b'a'..=b'z', ..] => "an HTML page (the download link may lead to a web page or an error)",
        _ if has(0, b"PK\x03\x04") => "a zip archive, such as a PyTorch checkpoint or an .npz file",
        _ if has(0, b"\x1f\x8b\x08") => "a gzip archive",
        _ if has(0, b"GGUF") => "a GGUF file",
        _ if has(0, b"\x93NUMPY") => "a NumPy array",
        _ if has(0, b"\x89HDF") => "an HDF5 file",
        _ if has(4, b"TFL3") => "a TensorFlow Lite model",
        _ if has(4, b"\0\0\0\0{\"") => "a safetensors file",
        [b'{', rest @ ..] if rest.trim_ascii_start().starts_with(b"\"") => "a JSON document",
        _ => return None,
    })
}

const NOT_PROTOBUF: &str = "the file is not an ONNX model: it is not a protobuf message";

/// Every exporter writes the IR version first, and no other kind of file that is recognized starts like it.
fn starts_like_a_model(bytes: &[u8]) -> bool {
    matches!(bytes, [0x08] | [0x08, 1..64, ..])
}

/// Refuses a file whose first bytes show that it is no model.
pub(in crate::onnx) fn check_head(mut head: &[u8]) -> Result<()> {
    ensure!(!head.is_empty(), Invalid, "the file is empty (0 bytes), so it is not an ONNX model");
    if let Some(kind) = recognize(head).filter(|_| !starts_like_a_model(head)) {
        bail!(Invalid, "the file is not an ONNX model: it is {kind}");
    }
    ensure!(super::ort_format::is_ort(head) || decode_key(&mut head).is_ok(), Invalid, "{NOT_PROTOBUF}");
    Ok(())
}

/// Checks that `bytes` are a whole run of protobuf fields, without looking inside them.
pub(super) fn check_outline(bytes: &[u8]) -> Result<()> {
    check_head(bytes)?;
    let mut rest = bytes;
    while !rest.is_empty() {
        let at = bytes.len() - rest.len();
        let length = match decode_key(&mut rest) {
            Ok((_, WireType::Varint)) => decode_varint(&mut rest).ok().map(|_| 0),
            Ok((_, WireType::LengthDelimited)) => decode_varint(&mut rest).ok(),
            Ok((_, WireType::ThirtyTwoBit)) => Some(4),
            Ok((_, WireType::SixtyFourBit)) => Some(8),
            _ => None,
        };
        let size = bytes.len();
        match length {
            Some(length) if length <= rest.len() as u64 => rest = &rest[length as usize..],
            _ if !starts_like_a_model(bytes) => bail!(Invalid, "{NOT_PROTOBUF}"),
            Some(length) => bail!(
                Invalid,
                "the file is truncated, as after an interrupted download: it has {size} bytes, but needs at least {}",
                length.saturating_add((size - rest.len()) as u64)
            ),
            None if size - at < 10 => {
                bail!(Invalid, "the file is truncated: it ends inside a field, after {size} bytes")
            }
            None => bail!(Invalid, "the file is damaged or truncated: it stops being an ONNX model at byte {at}"),
        }
    }
    Ok(())
}
