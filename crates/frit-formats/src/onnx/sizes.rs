//! How an operator gets at the contents of its small inputs: as symbolic sizes, or as constants.

use frit_ir::{DType, Dim, Error, MAX_RANK, Op, Result, Symbol, Tensor, Value, ensure, error};

use super::context::Context;
use super::shape_inference::{Element, Fact, Sources};
use super::specialization::MAX_PINNED_ELEMENTS;
use super::{Axis, AxisGuards, ValueType};

/// A length that is spelled with more symbols and operations than this gets a symbol of its own.
const MAX_SPELLING: u32 = 40;

/// What to guess for a rank about which nothing is known.
pub(super) const COMMON_RANKS: [i64; 6] = [2, 1, 3, 4, 5, 0];

/// The value of `dim` if every symbol were `length`.
pub(super) fn sample(dim: &Dim, length: i64) -> Option<i64> {
    dim.substitute(&|part| part.as_symbol().map(|_| length.into())).as_const()
}

fn unknown(role: &str) -> Error {
    error!(Unsupported, "{role} must be known before the model runs, not computed from its data")
}

impl Context<'_> {
    pub(super) fn catch_up(&mut self) {
        self.known.catch_up(&mut self.graph, self.job.limits);
    }

    /// The elements of `value`, if it is a weight, or is small and computed from constants.
    pub fn constant(&mut self, value: Value) -> Option<Tensor> {
        self.catch_up();
        if let Fact::Constant(tensor) = self.known.fact(value) { Some(tensor.clone()) } else { None }
    }

    /// The elements of `value`, on which the graph's structure depends. If need be, the import asks for pins.
    ///
    /// `role` names it in the message, as in "the axes".
    pub fn require_constant(&mut self, value: Value, role: &str) -> Result<Tensor> {
        self.constant(value).ok_or_else(|| match self.known_dims(value) {
            Some(dims) => self.need_lengths(&dims, role),
            None => self.need(self.known.sources(value), role),
        })
    }

    /// As [`Context::require_constant`], for integers.
    pub fn require_ints(&mut self, value: Value, role: &str) -> Result<Vec<i64>> {
        let tensor = self.require_constant(value, role)?;
        ensure!(tensor.dtype().is_integer(), Invalid, "{role} must be integers, not {}", tensor.dtype());
        ensure!(tensor.count() <= 1 << 20, Invalid, "{role}: {} numbers are too many", tensor.count());
        Ok(tensor.scalars().map(|number| number.to_i128().min(i64::MAX.into()) as i64).collect())
    }

    /// The number that `length` is, on which the graph's structure depends. If need be, the import asks for pins.
    pub fn require_length(&mut self, length: &Dim, role: &str) -> Result<usize> {
        self.catch_up();
        match length.as_const() {
            Some(number) => usize::try_from(number).map_err(|_| error!(Invalid, "{role} is {number}")),
            None => Err(self.need_lengths(std::slice::from_ref(length), role)),
        }
    }

    /// Asks for the pins that make numbers of `dims`.
    fn need_lengths(&self, dims: &[Dim], role: &str) -> Error {
        if dims.iter().any(Dim::depends_on_data) {
            return self
                .need(dims.iter().fold(Sources::default(), |all, dim| all.with(self.known.dim_sources(dim))), role);
        }
        for dim in dims {
            self.job.needs.borrow_mut().add_lengths(&self.job.open_axes.borrow(), dim, &|_| true);
        }
        unknown(role)
    }

    /// Asks for the pins that make known whatever is computed from `sources`, if there are any.
    pub(super) fn need(&self, sources: Sources, role: &str) -> Error {
        let model = self.job.model;
        let ports = model.inputs().iter().chain(model.overridable_inputs()).enumerate();
        let inputs: Vec<_> =
            ports.filter(|(index, _)| sources.has(Sources::input(*index))).map(|(_, port)| port).collect();
        let is_large = |declared: &ValueType| {
            let lengths = declared.axes().iter().map(|axis| if let Axis::Fixed(length) = axis { *length } else { 1 });
            lengths.fold(1, usize::saturating_mul) > MAX_PINNED_ELEMENTS
        };
        if !sources.has(Sources::RUN) && !inputs.iter().any(|port| is_large(&port.declared)) {
            let mut needs = self.job.needs.borrow_mut();
            needs.values.extend(inputs.iter().map(|port| port.name.clone()));
            // An input's own lengths come with its value, and may be the only ones that matter.
            if inputs.is_empty() {
                needs.axes = AxisGuards::All;
            }
        }
        unknown(role)
    }

    /// The integers in `value` as sizes, if they follow from constants and shapes.
    pub fn known_dims(&mut self, value: Value) -> Option<Vec<Dim>> {
        self.catch_up();
        match self.known.fact(value) {
            Fact::Unknown => None,
            Fact::Constant(tensor) if tensor.count() > 1 << 20 => None,
            Fact::Constant(tensor) => tensor.scalars().map(|number| Element::Constant(number).dim()).collect(),
            Fact::Elements(elements) => elements.iter().map(Element::dim).collect(),
        }
    }

    /// The integers in `value` as sizes of either sign. Those that depend on data are read when the model runs.
    pub fn dims(&mut self, value: Value) -> Result<Vec<Dim>> {
        ensure!(self.graph.dtype(value).is_integer(), Invalid, "sizes must be integers, not {}", self.graph.ty(value));
        if let Some(dims) = self.known_dims(value) {
            return Ok(dims);
        }
        let Some(elements) = self.known.elements(&self.graph, value) else { return self.read(value) };
        let mut dims = Vec::new();
        for (position, element) in elements.iter().enumerate() {
            dims.push(match (element.dim(), element) {
                (Some(dim), _) => dim,
                (None, &Element::Opaque { source, index, offset }) => self.read(source)?.swap_remove(index) + offset,
                (None, _) => self.read(value)?.swap_remove(position),
            });
        }
        Ok(dims)
    }

    /// The one integer in `value`, as [`Context::dims`] gives it.
    pub fn dim(&mut self, value: Value) -> Result<Dim> {
        let value = self.single(value)?;
        Ok(self.dims(value)?.swap_remove(0))
    }

    /// The lengths of a shape that `value` holds. A negative one fails the run.
    pub fn lengths(&mut self, value: Value) -> Result<Vec<Dim>> {
        let dims = self.dims(value)?;
        ensure!(dims.len() <= MAX_RANK, Unsupported, "a shape has rank {}, over the limit of {MAX_RANK}", dims.len());
        self.as_lengths(dims)
    }

    /// The same sizes, in a spelling that is fit for the lengths of axes. A negative one fails the run.
    pub fn as_lengths(&mut self, dims: Vec<Dim>) -> Result<Vec<Dim>> {
        let mut unwieldy = Vec::new();
        for dim in &dims {
            self.graph.require_at_most(&Dim::ZERO, dim, "a length is negative")?;
            let has_unknown_sign = dim.any_symbol(|symbol| matches!(symbol, Symbol::Integer(_)));
            let is_new = !self.known.named.contains_key(dim) && !unwieldy.contains(dim);
            if is_new && (has_unknown_sign || dim.complexity() > MAX_SPELLING) {
                unwieldy.push(dim.clone());
            }
        }
        if !unwieldy.is_empty() {
            let symbols: Vec<_> = unwieldy.iter().map(|_| self.graph.fresh_count()).collect();
            let values = self.graph.sizes(&unwieldy)?;
            self.graph.add(Op::ReadSizes(symbols.clone()), &[values])?;
            self.known.named.extend(unwieldy.into_iter().zip(symbols.into_iter().map(Dim::from)));
        }
        Ok(dims.into_iter().map(|dim| self.known.named.get(&dim).cloned().unwrap_or(dim)).collect())
    }

    /// [`Context::as_lengths`] for one size.
    pub fn as_length(&mut self, dim: Dim) -> Result<Dim> {
        Ok(self.as_lengths(vec![dim])?.swap_remove(0))
    }

    /// A symbol for each element of `value`.
    fn read(&mut self, value: Value) -> Result<Vec<Dim>> {
        if let Some(dims) = self.known.read.get(&value) {
            return Ok(dims.clone());
        }
        let mut count = self.graph.ty(value).count();
        if count.depends_on_data() && !self.scope.in_loop {
            // Any part that no other guess of this node has.
            let part = usize::MAX - self.known.read.len();
            count = self.guess(part, &count, &COMMON_RANKS, "the number of sizes depends on data").into();
        }
        let count = self.require_length(&count, "the number of sizes")?;
        ensure!(count <= 1024, Unsupported, "{count} sizes are too many to be computed at run time");
        let symbols: Vec<_> = (0..count).map(|_| self.graph.fresh_integer()).collect();
        let vector = self.graph.reshape(value, &[count.into()])?;
        let vector = self.graph.cast(vector, DType::I64)?;
        self.graph.add(Op::ReadSizes(symbols.clone()), &[vector])?;
        let dims: Vec<_> = symbols.into_iter().map(Dim::from).collect();
        self.known.read.insert(value, dims.clone());
        Ok(dims)
    }

    /// A tensor of one element, with rank zero. Exporters often write a vector of one where a scalar is due.
    pub fn single(&mut self, value: Value) -> Result<Value> {
        let ty = self.graph.ty(value).clone();
        self.graph.require_equal(&ty.count(), &Dim::ONE, format_args!("{ty} must hold exactly one value"))?;
        self.graph.reshape(value, &[])
    }

    /// Whether `dim` is negative, if that is so or not so for all ordinary inputs. A check guards the answer.
    pub fn is_negative(&mut self, dim: &Dim) -> Result<Option<bool>> {
        let minus_one = Dim::from(-1);
        let negative = match [2, 4096].map(|length| sample(dim, length).map(i64::is_negative)) {
            _ if dim.is_non_negative() => return Ok(Some(false)),
            _ if dim.is_at_most(&minus_one) => return Ok(Some(true)),
            [Some(small), Some(large)] if small == large && !dim.depends_on_data() => small,
            _ => return Ok(None),
        };
        let (low, high) = if negative { (dim, &minus_one) } else { (&Dim::ZERO, dim) };
        self.graph.require_at_most(low, high, format_args!("{dim} has an unusual sign"))?;
        Ok(Some(negative))
    }

    pub(super) fn is_dequantized_matrix(&self, value: Value) -> bool {
        let (graph, node) = (&self.graph, self.graph.producer(value));
        let is_codes = |&input: &Value| matches!(graph.dtype(input), DType::U8 | DType::I8) && graph.rank(input) > 1;
        matches!(node.op, Op::Map(_)) && graph.dtype(value).is_float() && node.inputs.first().is_some_and(is_codes)
    }

    /// `value`, or the same elements without the nodes that compute them.
    pub(super) fn folded(&mut self, value: Value) -> Result<Value> {
        if matches!(self.graph.producer(value).op, Op::Constant(_) | Op::Sizes(_)) {
            return Ok(value);
        }
        if let Some(tensor) = self.constant(value) {
            return self.graph.constant(tensor);
        }
        let Some(dims) = self.known_dims(value) else { return Ok(value) };
        let ty = self.graph.ty(value).clone();
        self.tensor_of(&dims, ty.dtype, &ty.shape)
    }

    /// A tensor that holds `dims`.
    pub(super) fn tensor_of(&mut self, dims: &[Dim], dtype: DType, shape: &[Dim]) -> Result<Value> {
        let vector = self.graph.sizes(dims)?;
        let shaped = self.graph.reshape(vector, shape)?;
        self.graph.cast(shaped, dtype)
    }
}
