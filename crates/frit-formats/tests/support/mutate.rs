//! Changes one field of a protobuf message and keeps the rest well formed, so that the change reaches the importer.

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

const AWKWARD: [i64; 16] =
    [0, 1, 2, 3, 5, 7, 33, -1, -2, -7, 1 << 20, i32::MAX as i64, 1 << 32, 1 << 62, i64::MAX, i64::MIN];

#[derive(Clone)]
enum Field<'a> {
    Number(u32, u64),
    Bytes(u32, &'a [u8]),
    Fixed(u32, WireType, &'a [u8]),
}

fn parse(mut rest: &[u8]) -> Option<Vec<Field<'_>>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        fields.push(match decode_key(&mut rest).ok()? {
            (tag, WireType::Varint) => Field::Number(tag, decode_varint(&mut rest).ok()?),
            (tag, WireType::LengthDelimited) => {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                Field::Bytes(tag, rest.split_off(..length)?)
            }
            (tag, kind @ WireType::ThirtyTwoBit) => Field::Fixed(tag, kind, rest.split_off(..4)?),
            _ => return None,
        });
    }
    Some(fields).filter(|fields| !fields.is_empty())
}

fn write(fields: &[Field]) -> Vec<u8> {
    let mut out = Vec::new();
    for field in fields {
        match *field {
            Field::Number(tag, number) => {
                encode_key(tag, WireType::Varint, &mut out);
                encode_varint(number, &mut out);
            }
            Field::Bytes(tag, bytes) => {
                encode_key(tag, WireType::LengthDelimited, &mut out);
                encode_varint(bytes.len() as u64, &mut out);
                out.extend(bytes);
            }
            Field::Fixed(tag, kind, bytes) => {
                encode_key(tag, kind, &mut out);
                out.extend(bytes);
            }
        }
    }
    out
}

/// The strings in a message, such as the names of its values and operators.
fn words<'a>(bytes: &'a [u8], depth: usize, found: &mut Vec<&'a [u8]>) {
    if bytes.iter().all(u8::is_ascii_graphic) {
        found.push(bytes);
    } else if depth < 32 {
        for field in parse(bytes).unwrap_or_default() {
            if let Field::Bytes(_, inner) = field {
                words(inner, depth + 1, found);
            }
        }
    }
}

/// `message` with one field changed, dropped or repeated.
pub fn mutate(message: &[u8], random: &mut SmallRng) -> Vec<u8> {
    let mut names = vec![&b""[..]];
    words(message, 0, &mut names);
    change(message, &names, 0, random)
}

fn change(bytes: &[u8], names: &[&[u8]], depth: usize, random: &mut SmallRng) -> Vec<u8> {
    let awkward = AWKWARD[random.random_range(..AWKWARD.len())];
    if bytes.iter().all(u8::is_ascii_graphic) {
        return names[random.random_range(..names.len())].to_vec();
    }
    let Some(mut fields) = parse(bytes).filter(|_| depth < 32) else {
        let (mut data, at) = (bytes.to_vec(), random.random_range(..bytes.len()) / 8 * 8);
        data[at..].iter_mut().zip(awkward.to_le_bytes()).for_each(|(byte, new)| *byte = new);
        return data;
    };
    // Larger fields hold more that can go wrong, but the bulk of a weight holds nothing.
    let weight = |&at: &usize| if let Field::Bytes(_, inner) = fields[at] { inner.len().clamp(8, 200) } else { 16 };
    let positions: Vec<_> = (0..fields.len()).collect();
    let at = *positions.choose_weighted(random, weight).unwrap_or(&0);
    let (changed, float) =
        (random.random_range(0..24), [0.0, -1.0, 1e30, f32::NAN][awkward as usize % 4].to_le_bytes());
    let inner;
    match fields[at].clone() {
        _ if changed == 0 => drop(fields.remove(at)),
        field if changed == 1 => fields.insert(at, field),
        Field::Number(tag, _) if changed < 8 => fields[at] = Field::Number(tag, random.random_range(0..30)),
        Field::Number(tag, _) => fields[at] = Field::Number(tag, awkward as u64),
        Field::Fixed(tag, kind, _) => fields[at] = Field::Fixed(tag, kind, &float),
        Field::Bytes(tag, old) => {
            inner = change(old, names, depth + 1, random);
            fields[at] = Field::Bytes(tag, &inner);
        }
    }
    write(&fields)
}
