//! Dense tensors in host memory.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use crate::text::List;
use crate::{Bytes, DType, Element, Limits, MAX_RANK, Result, Scalar, StringList, ensure, error};

/// Memory that tensors can share, such as a vector or a mapped file.
pub trait Storage: Send + Sync {
    /// All of it. The address and contents stay the same while it is shared.
    fn bytes(&self) -> &[u8];

    /// All of it, if it may be written.
    fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Says that `range` won't be read soon, so that a mapped file can give back its pages.
    fn release(&self, _range: Range<usize>) {}

    /// The text that its elements refer to, if they are strings.
    fn strings(&self) -> Option<&StringList> {
        None
    }
}

/// A vector that is only read. It may hold `bool`s, for which not every byte is a value.
struct Frozen<T>(Vec<T>);

impl<T: Element> Storage for Frozen<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Writable memory that is aligned for every element type, and the position that it starts at.
struct Words(Vec<u64>, usize);

impl Words {
    /// The bytes of a cache line.
    const LINE: usize = 64;

    /// Zeros. Many start on a cache line, since a vector that straddles two takes twice as long to read or write.
    fn zeroed(bytes: usize) -> Option<Self> {
        let slack = if bytes >= 16 * Self::LINE { Self::LINE - 8 } else { 0 };
        let mut words: Vec<u64> = bytemuck::allocation::try_zeroed_vec((bytes + slack).div_ceil(8)).ok()?;
        let start = (words.as_ptr().addr().wrapping_neg() % Self::LINE).min(slack) / 8;
        words.truncate(start + bytes.div_ceil(8));
        Some(Self(words, start))
    }
}

impl Storage for Words {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0[self.1..])
    }

    fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(bytemuck::cast_slice_mut(&mut self.0[self.1..]))
    }
}

/// A row-major array. Clones share their elements, which need not be aligned.
///
/// Two tensors are equal when their types, shapes and bits are. Strings are compared by their text.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Arc<dyn Storage>,
    range: Range<usize>,
}

/// The bytes that a dense tensor takes, or an error if no address space could hold it.
pub fn byte_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, Unsupported, "a tensor has rank {}, over the limit of {MAX_RANK}", shape.len());
    // Zeros are left out of the test, so that the strides of an empty tensor can't overflow either.
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &length| bytes.checked_mul(length.max(1)));
    match bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(_) if shape.contains(&0) => Ok(0),
        Some(bytes) => Ok(bytes),
        None => Err(error!(Memory, "a tensor of {dtype}{} is too large for any memory limit", List(shape))),
    }
}

impl Tensor {
    /// Takes `values` without copying them.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self> {
        let wanted = byte_size(T::DTYPE, shape)? / T::DTYPE.size();
        ensure!(values.len() == wanted, Shape, "shape {} holds {wanted} values, not {}", List(shape), values.len());
        let mut tensor = Self::vector(values);
        tensor.shape = shape.to_vec();
        Ok(tensor)
    }

    /// A tensor of rank one.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        let (shape, range) = (vec![values.len()], 0..size_of_val(values.as_slice()));
        Self { dtype: T::DTYPE, shape, storage: Arc::new(Frozen(values)), range }
    }

    /// A tensor of rank zero.
    pub fn scalar(value: impl Into<Scalar>) -> Self {
        let value = value.into();
        let storage = Arc::new(Words(vec![value.bits()], 0));
        Self { dtype: value.dtype(), shape: Vec::new(), storage, range: 0..value.dtype().size() }
    }

    /// A writable tensor of zero bits, refused before it is allocated if it is over the memory limit.
    pub fn zeros(dtype: DType, shape: &[usize], limits: &Limits) -> Result<Self> {
        let bytes = byte_size(dtype, shape)?;
        limits.check_memory(bytes, format_args!("a tensor of {dtype}{}", List(shape)))?;
        let words = Words::zeroed(bytes).ok_or_else(|| {
            error!(Memory, "out of memory: a tensor of {dtype}{} needs {}", List(shape), Bytes(bytes))
        })?;
        Ok(Self { dtype, shape: shape.to_vec(), storage: Arc::new(words), range: 0..bytes })
    }

    /// A tensor whose elements are `element(0)`, `element(1)` and so on, each cast to `dtype`.
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        limits: &Limits,
        mut element: impl FnMut(usize) -> Result<Scalar>,
    ) -> Result<Self> {
        let mut tensor = Self::zeros(dtype, shape, limits)?;
        for (index, bytes) in tensor.bytes_mut()?.chunks_exact_mut(dtype.size()).enumerate() {
            if index % 4096 == 4095 {
                limits.check_time()?;
            }
            element(index)?.cast(dtype).write(bytes);
        }
        Ok(tensor)
    }

    /// A copy of little-endian elements.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let (wanted, found) = (byte_size(dtype, shape)?, bytes.len());
        ensure!(found == wanted, Invalid, "a tensor of {dtype}{} takes {wanted} bytes, not {found}", List(shape));
        let mut tensor = Self::zeros(dtype, shape, &Limits::default())?;
        let copy = tensor.bytes_mut()?;
        copy.copy_from_slice(bytes);
        match dtype {
            DType::Bool => copy.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0)),
            _ if dtype.bits() < 8 => copy.iter_mut().for_each(|byte| *byte &= (1 << dtype.bits()) - 1),
            _ => {}
        }
        Ok(tensor)
    }

    /// The little-endian elements at `offset` in `storage`, without a copy unless the type is narrower than a byte.
    pub fn from_storage(dtype: DType, shape: &[usize], storage: Arc<dyn Storage>, offset: usize) -> Result<Self> {
        let (bytes, available) = (byte_size(dtype, shape)?, storage.bytes().len());
        ensure!(
            offset <= available && bytes <= available - offset,
            Invalid,
            "a tensor of {dtype}{} takes {bytes} bytes from offset {offset}, but there are only {available}",
            List(shape)
        );
        let range = offset..offset + bytes;
        if dtype.bits() < 8 {
            return Self::from_bytes(dtype, shape, &storage.bytes()[range]);
        }
        Ok(Self { dtype, shape: shape.to_vec(), storage, range })
    }

    /// Some positions along its first axis, without a copy.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let count = self.shape.first().filter(|&&count| rows.start <= rows.end && rows.end <= count && count > 0);
        let count =
            count.ok_or_else(|| error!(Invalid, "a tensor of shape {} has no rows {rows:?}", List(&self.shape)))?;
        let [start, end] = [rows.start, rows.end].map(|row| self.range.start + row * (self.range.len() / count));
        Ok(Self { shape: [&[rows.len()], &self.shape[1..]].concat(), range: start..end, ..self.clone() })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.range.len() / self.dtype.size()
    }

    /// Its elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[self.range.clone()]
    }

    pub(crate) fn string_list(&self) -> Option<&StringList> {
        self.storage.strings()
    }

    /// Its elements' bytes for writing, after copying them if they are shared or read-only.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if self.writable_storage().is_none() {
            *self = Self::from_bytes(self.dtype, &self.shape, self.bytes())?;
        }
        let range = self.range.clone();
        self.writable_storage().map(|bytes| &mut bytes[range]).ok_or_else(|| error!(Internal, "a copy is read-only"))
    }

    fn writable_storage(&mut self) -> Option<&mut [u8]> {
        Arc::get_mut(&mut self.storage)?.bytes_mut()
    }

    /// Becomes a writable tensor with arbitrary elements. Its memory is reused if it is large enough and not shared.
    pub fn reset(&mut self, dtype: DType, shape: &[usize], limits: &Limits) -> Result<()> {
        let bytes = byte_size(dtype, shape)?;
        if self.writable_storage().is_none_or(|storage| storage.len() < bytes) {
            *self = Self::zeros(dtype, shape, limits)?;
        }
        (self.dtype, self.range) = (dtype, 0..bytes);
        shape.clone_into(&mut self.shape);
        Ok(())
    }

    /// Its elements, which are copied only if they are not aligned.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        ensure!(self.dtype == T::DTYPE, Input, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        if let Ok(aligned) = bytemuck::checked::try_cast_slice(self.bytes()) {
            return Ok(Cow::Borrowed(aligned));
        }
        let mut values = Vec::new();
        Limits::default().reserve(&mut values, self.count(), "an aligned copy of a tensor")?;
        for bytes in self.bytes().chunks_exact(size_of::<T>()) {
            let value = bytemuck::checked::try_pod_read_unaligned(bytes);
            values.push(value.map_err(|_| error!(Input, "a bool tensor holds a byte other than 0 or 1"))?);
        }
        Ok(Cow::Owned(values))
    }

    /// The element at `index` in row-major order.
    ///
    /// # Panics
    /// If `index` is not below [`Tensor::count`].
    pub fn get(&self, index: usize) -> Scalar {
        Scalar::read(self.dtype, &self.bytes()[index * self.dtype.size()..])
    }

    /// Its elements in row-major order.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + DoubleEndedIterator + Clone {
        self.bytes().chunks_exact(self.dtype.size()).map(|bytes| Scalar::read(self.dtype, bytes))
    }

    /// The same elements in another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let fits = byte_size(self.dtype, shape)? == self.range.len();
        ensure!(fits, Shape, "cannot reshape {} to {}", List(&self.shape), List(shape));
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }

    /// Its elements, each converted by [`Scalar::cast`].
    pub fn cast(&self, to: DType, limits: &Limits) -> Result<Self> {
        let is_possible = (self.dtype == DType::String) == (to == DType::String);
        ensure!(is_possible, Input, "a tensor of {} can't be cast to {to}", self.dtype);
        if to == self.dtype { Ok(self.clone()) } else { Self::from_fn(to, &self.shape, limits, |at| Ok(self.get(at))) }
    }

    /// Says that the elements won't be read soon. Those of a mapped file stop counting as the process's memory.
    pub fn release(&self) {
        self.storage.release(self.range.clone());
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        if self.string_list().or(other.string_list()).is_some() {
            return self.shape == other.shape
                && matches!((self.strings(), other.strings()), (Ok(a), Ok(b)) if a.clone().eq(b.clone()));
        }
        let (mine, theirs) = (self.bytes(), other.bytes());
        self.dtype == other.dtype && self.shape == other.shape && (std::ptr::eq(mine, theirs) || mine == theirs)
    }
}

impl Eq for Tensor {}

/// A tensor as the payload of a graph's node.
///
/// Small ones are the same when their elements are, and large ones when they share memory. Comparing and hashing
/// therefore never read a mapped weight.
#[derive(Clone, Debug)]
pub struct Literal(pub Tensor);

impl Literal {
    const SMALL_BYTES: usize = 512;

    fn identity(&self) -> (DType, &[usize], Result<&[u8], *const u8>) {
        let bytes = self.0.bytes();
        (self.0.dtype, &self.0.shape, if bytes.len() <= Self::SMALL_BYTES { Ok(bytes) } else { Err(bytes.as_ptr()) })
    }
}

impl PartialEq for Literal {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Literal {}

impl Hash for Literal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let first: Vec<_> = match self.strings() {
            Ok(strings) => strings.take(SHOWN).map(|text| format!("{text:?}")).collect(),
            Err(_) => self.scalars().take(SHOWN).map(|value| value.to_string()).collect(),
        };
        let more = if self.count() > SHOWN { ", ..." } else { "" };
        write!(f, "{}{} {{{}{more}}}", self.dtype, List(&self.shape), first.join(", "))
    }
}
