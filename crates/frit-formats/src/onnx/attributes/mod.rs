//! Reads a node's attributes as Rust types, and refuses those that nothing has read.

mod ignored;

use frit_ir::{Context as _, DType, List, Result, Tensor, bail, ensure, error};

use super::context::Context;
use super::syntax::{Attribute, Body, OperatorName, Weight};
use super::types::dtype_from_code;

/// A type that an attribute can be read as.
pub(crate) trait FromAttribute<'m>: Sized {
    fn read(attribute: &'m Attribute) -> Result<Self>;
}

macro_rules! readers {
    ($($type:ty, $kind:literal, { $($pattern:pat => $value:expr),+ })*) => {$(
        impl<'m> FromAttribute<'m> for $type {
            fn read(attribute: &'m Attribute) -> Result<Self> {
                match attribute {
                    $($pattern => Ok($value),)+
                    _ => bail!(Invalid, "it must be {}", $kind),
                }
            }
        }
    )*};
}

readers! {
    i64, "an integer", { Attribute::Int(value) => *value }
    usize, "an integer", { Attribute::Int(value) => non_negative(*value)? }
    bool, "0 or 1", { Attribute::Int(value) => *value != 0 }
    DType, "an element type", { Attribute::Int(code) => dtype_from_code(*code)? }
    f32, "a float", { Attribute::Float(value) => *value, Attribute::Int(value) => *value as f32 }
    f64, "a float", { Attribute::Float(value) => (*value).into(), Attribute::Int(value) => *value as f64 }
    &'m str, "a string", { Attribute::Text(value) => value }
    &'m [i64], "a list of integers", {
        Attribute::Ints(values) => values, Attribute::Int(value) => std::slice::from_ref(value)
    }
    Vec<usize>, "a list of integers", {
        Attribute::Ints(values) => values.iter().copied().map(non_negative).collect::<Result<_>>()?
    }
    &'m [f32], "a list of floats", { Attribute::Floats(values) => values }
    &'m [String], "a list of strings", { Attribute::Texts(values) => values }
    &'m Weight, "a tensor", { Attribute::Tensor(weight) => weight }
    &'m Body, "a graph", { Attribute::Body(body) => body }
}

fn non_negative(value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(Invalid, "{value} is negative"))
}

impl<'m> Context<'m> {
    /// Looks up the current node's attribute, which from now on counts as read.
    pub(super) fn take_note_of(&self, name: &str) -> Option<&'m Attribute> {
        let position = self.call.attributes.iter().position(|(key, _)| *key == name)?;
        self.call.read.borrow_mut().push(position);
        Some(self.call.attributes[position].1)
    }

    /// Fails if the current node has an attribute that may change its result, but that its operator has not read.
    pub(super) fn refuse_unread_attributes(&self, operator: &OperatorName) -> Result<()> {
        let read = self.call.read.borrow();
        let is_read = |name: &str| read.iter().any(|&position| self.call.attributes[position].0 == name);
        match self.call.attributes.iter().find(|(name, _)| !is_read(name) && !ignored::has(operator, name)) {
            Some((name, _)) => bail!(Unsupported, "attribute {name:?} is not supported in opset {}", self.opset()),
            None => Ok(()),
        }
    }

    /// The current node's attribute, if it has one of this name.
    pub fn attribute<T: FromAttribute<'m>>(&self, name: &str) -> Result<Option<T>> {
        self.take_note_of(name).map(T::read).transpose().context(|| format!("attribute {name:?}"))
    }

    /// The attribute, or its default.
    pub fn attribute_or<T: FromAttribute<'m>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.attribute(name)?.unwrap_or(default))
    }

    /// An attribute that has no default.
    pub fn required<T: FromAttribute<'m>>(&self, name: &str) -> Result<T> {
        self.attribute(name)?.ok_or_else(|| error!(Invalid, "attribute {name:?} is missing"))
    }

    /// A tensor attribute.
    pub fn tensor_attribute(&self, name: &str) -> Result<Option<Tensor>> {
        self.attribute::<&Weight>(name)?.map(|weight| weight.tensor(self.limits()).cloned()).transpose()
    }

    /// What the string in an attribute stands for. The first of the `choices` is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.attribute_or(name, choices[0].0)?;
        choices.iter().find(|choice| choice.0 == given).map(|choice| choice.1).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
            error!(Invalid, "attribute {name:?} is {given:?}, but must be one of {}", names.join(", "))
        })
    }

    /// The attribute `axis`, counted from the front of `rank` axes.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.attribute_or("axis", default)?, rank)
    }
}

/// An axis that may be counted from the back, counted from the front.
pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let count = rank as i64;
    ensure!((-count..count).contains(&axis), Invalid, "axis {axis} is out of range for rank {rank}");
    Ok(axis.rem_euclid(count) as usize)
}

/// Different axes, in their given order, each counted from the front.
pub(crate) fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), Invalid, "the axes {} repeat", List(axes));
        resolved.push(axis);
    }
    Ok(resolved)
}
