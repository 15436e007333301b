//! Turns ONNX Runtime's `.ort` format into ONNX.
//!
//! It is the same model as a FlatBuffer, whose schema is `ort.fbs`. Each function here writes one of ONNX's messages
//! from one of its tables. A pair of numbers is a field's in the table, and then its tag in the message.

use frit_ir::{Result, ensure, error};
use prost::encoding::{WireType, encode_key, encode_varint};
use rustc_hash::FxHashMap;

use super::flatbuffer::Table;
use crate::onnx::MAX_NESTING;

/// Tables may be shared, so a small file could stand for an endless model. A real one grows only by repeating names.
const MAX_GROWTH: usize = 64;
/// A message's length is written once it is known, as a varint that is padded to this many bytes.
const LENGTH_BYTES: usize = 5;
/// The most that a key and a number take.
const FIELD_BYTES: usize = 12;

pub fn is_ort(file: &[u8]) -> bool {
    file.get(4..8) == Some(b"ORTM")
}

pub fn to_onnx(file: &[u8]) -> Result<Vec<u8>> {
    let model = Table::root(file)?.table(1)?.ok_or_else(|| error!(Invalid, "it holds no model"))?;
    let mut writer = Writer { out: Vec::new(), budget: file.len().saturating_mul(MAX_GROWTH), depth: 0 };
    writer.model(model).map(|()| writer.out)
}

struct Writer {
    out: Vec<u8>,
    /// The bytes that may still be written or looked at.
    budget: usize,
    depth: usize,
}

type Write = fn(&mut Writer, Table<'_>) -> Result<()>;

impl Writer {
    fn model(&mut self, model: Table<'_>) -> Result<()> {
        self.integer(1, i64::from_le_bytes(model.scalar(0)?))?;
        self.integer(5, i64::from_le_bytes(model.scalar(5)?))?;
        self.texts(model, &[(2, 2), (3, 3), (4, 4), (6, 6)])?;
        self.optional(model, (7, 7), Self::graph)?;
        self.repeated(model, (1, 8), |writer, opset| {
            writer.texts(opset, &[(0, 1)])?;
            writer.integer(2, i64::from_le_bytes(opset.scalar(1)?))
        })?;
        self.repeated(model, (9, 14), |writer, property| writer.texts(property, &[(0, 1), (1, 2)]))
    }

    fn graph(&mut self, graph: Table<'_>) -> Result<()> {
        self.repeated(graph, (2, 1), Self::node)?;
        self.repeated(graph, (0, 5), Self::tensor)?;
        self.repeated(graph, (7, 15), |writer, sparse| {
            writer.optional(sparse, (0, 1), Self::tensor)?;
            writer.optional(sparse, (1, 2), Self::tensor)?;
            writer.integers(sparse, (2, 3))
        })?;
        // The inputs and outputs are names among all of the graph's values.
        let mut values = FxHashMap::default();
        for value in graph.tables(1)? {
            let name = value.bytes(0)?;
            self.spend(name.len())?;
            values.insert(name, value);
        }
        for (field, tag) in [(5, 11), (6, 12)] {
            for name in graph.strings(field)? {
                self.message(tag, |writer| {
                    writer.bytes(1, name)?;
                    values.get(name).map_or(Ok(()), |&value| writer.optional(value, (2, 2), Self::value_type))
                })?;
            }
        }
        Ok(())
    }

    fn node(&mut self, node: Table<'_>) -> Result<()> {
        self.strings(node, (8, 1))?;
        self.strings(node, (9, 2))?;
        self.texts(node, &[(0, 3), (5, 4), (2, 7)])?;
        self.repeated(node, (10, 5), Self::attribute)
    }

    fn attribute(&mut self, attribute: Table<'_>) -> Result<()> {
        self.texts(attribute, &[(0, 1), (5, 4)])?;
        self.integer(20, i32::from_le_bytes(attribute.scalar(2)?).into())?;
        self.float(2, attribute.scalar(3)?)?;
        self.integer(3, i64::from_le_bytes(attribute.scalar(4)?))?;
        self.optional(attribute, (6, 5), Self::tensor)?;
        self.optional(attribute, (7, 6), Self::graph)?;
        attribute.numbers(8)?.iter().try_for_each(|&bits| self.float(7, bits))?;
        self.integers(attribute, (9, 8))?;
        self.strings(attribute, (10, 9))
    }

    fn tensor(&mut self, tensor: Table<'_>) -> Result<()> {
        let is_external = tensor.has(6)? && i64::from_le_bytes(tensor.scalar(6)?) >= 0;
        ensure!(!is_external, Unsupported, "external data is not supported in this format");
        self.integers(tensor, (2, 1))?;
        self.integer(2, i32::from_le_bytes(tensor.scalar(3)?).into())?;
        self.strings(tensor, (5, 6))?;
        self.texts(tensor, &[(0, 8), (4, 9)])
    }

    fn value_type(&mut self, info: Table<'_>) -> Result<()> {
        match info.scalar(1)? {
            [1] => self.optional(info, (2, 1), |writer, tensor| {
                writer.integer(1, i32::from_le_bytes(tensor.scalar(0)?).into())?;
                writer.optional(tensor, (1, 2), |writer, shape| writer.repeated(shape, (0, 1), Self::axis))
            }),
            [2] => self.optional(info, (2, 4), |writer, sequence| writer.optional(sequence, (0, 1), Self::value_type)),
            [3] => self.optional(info, (2, 5), |writer, map| {
                writer.integer(1, i32::from_le_bytes(map.scalar(0)?).into())?;
                writer.optional(map, (1, 2), Self::value_type)
            }),
            _ => Ok(()),
        }
    }

    fn axis(&mut self, axis: Table<'_>) -> Result<()> {
        self.texts(axis, &[(1, 3)])?;
        let Some(length) = axis.table(0)? else { return Ok(()) };
        match length.scalar(0)? {
            [1] => self.integer(1, i64::from_le_bytes(length.scalar(1)?)),
            [2] => self.texts(length, &[(2, 2)]),
            _ => Ok(()),
        }
    }

    fn optional(&mut self, table: Table<'_>, (field, tag): (usize, u32), write: Write) -> Result<()> {
        table.table(field)?.map_or(Ok(()), |inner| self.message(tag, |writer| write(writer, inner)))
    }

    fn repeated(&mut self, table: Table<'_>, (field, tag): (usize, u32), write: Write) -> Result<()> {
        table.tables(field)?.into_iter().try_for_each(|inner| self.message(tag, |writer| write(writer, inner)))
    }

    fn texts(&mut self, table: Table<'_>, fields: &[(usize, u32)]) -> Result<()> {
        for &(field, tag) in fields {
            if table.has(field)? {
                self.bytes(tag, table.bytes(field)?)?;
            }
        }
        Ok(())
    }

    fn strings(&mut self, table: Table<'_>, (field, tag): (usize, u32)) -> Result<()> {
        table.strings(field)?.into_iter().try_for_each(|text| self.bytes(tag, text))
    }

    fn integers(&mut self, table: Table<'_>, (field, tag): (usize, u32)) -> Result<()> {
        table.numbers(field)?.iter().try_for_each(|&bytes| self.integer(tag, i64::from_le_bytes(bytes)))
    }

    fn message(&mut self, tag: u32, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        // A graph, a node and an attribute make one level, and a type ends the last.
        ensure!(self.depth < 4 * MAX_NESTING, Unsupported, "graphs are nested deeper than the limit of {MAX_NESTING}");
        self.key(tag, WireType::LengthDelimited, 0)?;
        let head = self.out.len();
        self.out.extend([0; LENGTH_BYTES]);
        self.depth += 1;
        write(self)?;
        self.depth -= 1;
        let length = (self.out.len() - head - LENGTH_BYTES) as u64;
        ensure!(length >> (7 * LENGTH_BYTES) == 0, Unsupported, "the model is too large");
        for (at, byte) in self.out[head..][..LENGTH_BYTES].iter_mut().enumerate() {
            *byte = (length >> (7 * at)) as u8 & 0x7f | u8::from(at + 1 < LENGTH_BYTES) << 7;
        }
        Ok(())
    }

    fn bytes(&mut self, tag: u32, bytes: &[u8]) -> Result<()> {
        self.key(tag, WireType::LengthDelimited, bytes.len())?;
        encode_varint(bytes.len() as u64, &mut self.out);
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn integer(&mut self, tag: u32, value: i64) -> Result<()> {
        self.key(tag, WireType::Varint, 0).map(|()| encode_varint(value.cast_unsigned(), &mut self.out))
    }

    fn float(&mut self, tag: u32, bits: [u8; 4]) -> Result<()> {
        self.key(tag, WireType::ThirtyTwoBit, 0).map(|()| self.out.extend(bits))
    }

    /// Starts a field, and makes room for it. It is a number, or a number and then `length` bytes.
    fn key(&mut self, tag: u32, kind: WireType, length: usize) -> Result<()> {
        self.spend(length)?;
        self.out.try_reserve(length + FIELD_BYTES).map_err(|_| error!(Memory, "there is no memory to read it"))?;
        encode_key(tag, kind, &mut self.out);
        Ok(())
    }

    fn spend(&mut self, length: usize) -> Result<()> {
        let left = self.budget.checked_sub(length + FIELD_BYTES);
        self.budget = left.ok_or_else(|| error!(Invalid, "it is damaged: its tables repeat each other"))?;
        Ok(())
    }
}
