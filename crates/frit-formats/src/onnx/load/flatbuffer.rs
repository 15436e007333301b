//! Reads the tables of a FlatBuffer (flatbuffers.dev/internals), and checks every offset.

use frit_ir::{Result, error};

/// A table, whose fields go by their numbers in the schema. One that is left out has its default.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    file: &'a [u8],
    start: usize,
}

fn slice(file: &[u8], start: usize, length: usize) -> Result<&[u8]> {
    let bytes = file.get(start..).and_then(|rest| rest.get(..length));
    bytes.ok_or_else(|| error!(Invalid, "it is truncated or damaged: an offset leads outside it"))
}

fn array<const N: usize>(file: &[u8], start: usize) -> Result<[u8; N]> {
    slice(file, start, N).map(|bytes| std::array::from_fn(|at| bytes[at]))
}

/// Where the offset at `place` leads.
fn follow(file: &[u8], place: usize) -> Result<usize> {
    Ok(place.saturating_add(u32::from_le_bytes(array(file, place)?) as usize))
}

/// The elements of the vector or string that the offset at `place` leads to, and where they start.
fn vector(file: &[u8], place: usize, element_bytes: usize) -> Result<(&[u8], usize)> {
    let head = follow(file, place)?;
    let count = u32::from_le_bytes(array(file, head)?) as usize;
    Ok((slice(file, head + 4, count.saturating_mul(element_bytes))?, head + 4))
}

impl<'a> Table<'a> {
    pub fn root(file: &'a [u8]) -> Result<Self> {
        Ok(Self { file, start: follow(file, 0)? })
    }

    /// Where a field is, by the table's vtable.
    fn place(self, field: usize) -> Result<Option<usize>> {
        let vtable = self.start.wrapping_sub(i32::from_le_bytes(array(self.file, self.start)?) as usize);
        let entry =
            |at: usize| array(self.file, vtable.saturating_add(at)).map(|bytes| u16::from_le_bytes(bytes).into());
        let at = 4 + 2 * field;
        let offset = if at < entry(0)? { entry(at)? } else { 0 };
        Ok((offset != 0).then(|| self.start + offset))
    }

    /// The bytes of a number whose default is zero.
    pub fn scalar<const N: usize>(self, field: usize) -> Result<[u8; N]> {
        self.place(field)?.map_or(Ok([0; N]), |place| array(self.file, place))
    }

    pub fn has(self, field: usize) -> Result<bool> {
        Ok(self.place(field)?.is_some())
    }

    pub fn table(self, field: usize) -> Result<Option<Self>> {
        self.place(field)?.map(|place| Ok(Self { start: follow(self.file, place)?, ..self })).transpose()
    }

    /// A vector of numbers of `N` bytes each.
    pub fn numbers<const N: usize>(self, field: usize) -> Result<&'a [[u8; N]]> {
        self.place(field)?.map_or(Ok(&[]), |place| Ok(vector(self.file, place, N)?.0.as_chunks().0))
    }

    /// A string, or a vector of bytes.
    pub fn bytes(self, field: usize) -> Result<&'a [u8]> {
        self.numbers::<1>(field).map(<[_]>::as_flattened)
    }

    /// Where each element of a vector of offsets is.
    fn elements(self, field: usize) -> Result<impl Iterator<Item = usize>> {
        let (bytes, start) = self.place(field)?.map_or(Ok((&[][..], 0)), |place| vector(self.file, place, 4))?;
        Ok((start..start + bytes.len()).step_by(4))
    }

    pub fn tables(self, field: usize) -> Result<Vec<Self>> {
        self.elements(field)?.map(|place| Ok(Self { start: follow(self.file, place)?, ..self })).collect()
    }

    pub fn strings(self, field: usize) -> Result<Vec<&'a [u8]>> {
        self.elements(field)?.map(|place| Ok(vector(self.file, place, 1)?.0)).collect()
    }
}
