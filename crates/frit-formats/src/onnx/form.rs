//! How an [`Item`] is laid out as a list of tensors, where it crosses the edge of a graph.

use frit_ir::{DType, Dim, Graph, Limits, Result, Scalar, StringPool, Tensor, Value, bail, ensure, error};
use frit_ops::sequence::unpack;

use super::OnnxValue;
use super::context::Context;
use super::item::{AnyRank, CommonShape, Item, Ragged};
use super::ops::ragged;
use super::subgraph::ranks::MAX_RANKS;

/// An element type and a shape, with `None` for the lengths that vary.
pub(super) type Outline = (DType, Vec<Option<Dim>>);

/// The kind and the shapes of an item, as far as they are the same each time that it is computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Tensor(Outline),
    /// Two or more, the highest rank first.
    AnyRank(Vec<Outline>),
    List(DType, Vec<Outline>),
    Ragged(DType, CommonShape),
    /// The keys and the values.
    Map([Outline; 2]),
    /// Nothing inside means that it is always absent.
    Optional(Option<Box<Form>>),
}

impl Form {
    /// The form of `item`, with only those lengths that are `visible`.
    pub fn of(graph: &Graph, item: &Item, visible: &dyn Fn(&Dim) -> bool) -> Self {
        let keep = |dim: &Dim| visible(dim).then(|| dim.clone());
        let outline = |&value: &Value| (graph.dtype(value), graph.shape(value).iter().map(keep).collect());
        match item {
            Item::Tensor(value) => Self::Tensor(outline(value)),
            Item::AnyRank(varying) => Self::AnyRank(varying.tensors.iter().map(outline).collect()),
            Item::List(dtype, values) => Self::List(*dtype, values.iter().map(outline).collect()),
            Item::Ragged(Ragged { data, common, .. }) => Self::Ragged(
                graph.dtype(*data),
                match common {
                    CommonShape::Axes(axes) => CommonShape::Axes(axes.iter().map(|dim| keep(dim.as_ref()?)).collect()),
                    other => other.clone(),
                },
            ),
            Item::Map { keys, values } => Self::Map([keys, values].map(outline)),
            Item::Optional { content, .. } => {
                Self::Optional(content.as_ref().map(|content| Box::new(Self::of(graph, content, visible))))
            }
        }
    }

    /// The most exact form that fits the items of both.
    pub fn join(&self, other: &Self) -> Result<Self> {
        let join = |a: &Outline, b: &Outline| match CommonShape::Axes(a.1.clone()).join(&CommonShape::Axes(b.1.clone()))
        {
            CommonShape::Axes(axes) if a.0 == b.0 => Some((a.0, axes)),
            _ => None,
        };
        Ok(match (self, other) {
            (Self::Tensor(_) | Self::AnyRank(_), Self::Tensor(_) | Self::AnyRank(_)) => {
                let mut all = self.alternatives().to_vec();
                for new in other.alternatives() {
                    ensure!(
                        all[0].0 == new.0,
                        Invalid,
                        "a tensor is {} in one place and {} in another",
                        all[0].0,
                        new.0
                    );
                    match all.iter().enumerate().find_map(|(at, old)| Some((at, join(old, new)?))) {
                        Some((at, joint)) => all[at] = joint,
                        None => all.push(new.clone()),
                    }
                }
                ensure!(
                    all.len() <= MAX_RANKS,
                    Unsupported,
                    "a tensor has more than {MAX_RANKS} ranks, depending on data"
                );
                all.sort_unstable_by_key(|outline| std::cmp::Reverse(outline.1.len()));
                if all.len() == 1 { Self::Tensor(all.swap_remove(0)) } else { Self::AnyRank(all) }
            }
            (Self::Optional(None), Self::Optional(None)) => self.clone(),
            (Self::Optional(None), known) | (known, Self::Optional(None)) => match known {
                Self::Optional(_) => known.clone(),
                _ => known.clone().optional()?,
            },
            (Self::Optional(Some(a)), Self::Optional(Some(b))) => a.join(b)?.optional()?,
            (Self::Optional(Some(a)), b) | (b, Self::Optional(Some(a))) => a.join(b)?.optional()?,
            (Self::Map(a), Self::Map(b)) => match (join(&a[0], &b[0]), join(&a[1], &b[1])) {
                (Some(keys), Some(values)) => Self::Map([keys, values]),
                _ => bail!(Invalid, "a map has one type in one place and another in another"),
            },
            (Self::List(dtype, a), Self::List(_, b))
                if a.len() == b.len() && a.iter().zip(b).all(|(a, b)| join(a, b).is_some()) =>
            {
                Self::List(*dtype, a.iter().zip(b).filter_map(|(a, b)| join(a, b)).collect())
            }
            _ => match (self.as_sequence(), other.as_sequence()) {
                (Some(a), Some(b)) if a.0 == b.0 => Self::Ragged(a.0, a.1.join(&b.1)),
                (Some(a), Some(b)) => bail!(Invalid, "a sequence holds {} in one place and {} in another", a.0, b.0),
                _ => bail!(Invalid, "a value is a tensor, a sequence or a map in one place, but not in another"),
            },
        })
    }

    fn optional(self) -> Result<Self> {
        ensure!(!matches!(self, Self::AnyRank(_)), Unsupported, "the rank of an optional tensor depends on data");
        Ok(Self::Optional(Some(Box::new(self))))
    }

    /// The outline for each rank that a tensor may have.
    fn alternatives(&self) -> &[Outline] {
        match self {
            Self::Tensor(outline) => std::slice::from_ref(outline),
            Self::AnyRank(outlines) => outlines,
            _ => &[],
        }
    }

    fn as_sequence(&self) -> Option<(DType, CommonShape)> {
        match self {
            Self::List(dtype, outlines) => {
                let shapes = outlines.iter().map(|outline| CommonShape::Axes(outline.1.clone()));
                Some((*dtype, shapes.fold(CommonShape::Any, |all, shape| all.join(&shape))))
            }
            Self::Ragged(dtype, common) => Some((*dtype, common.clone())),
            _ => None,
        }
    }

    /// The tensors that it is laid out as.
    pub fn outlines(&self) -> Vec<Outline> {
        match self {
            Self::Tensor(outline) => vec![outline.clone()],
            Self::AnyRank(outlines) => [&[(DType::I64, Vec::new())], &outlines[..]].concat(),
            Self::List(_, outlines) => outlines.clone(),
            Self::Ragged(dtype, _) => ragged::outlines(*dtype),
            Self::Map(outlines) => outlines.to_vec(),
            Self::Optional(None) => Vec::new(),
            Self::Optional(Some(content)) => [vec![(DType::Bool, Vec::new())], content.outlines()].concat(),
        }
    }

    /// Lays out an item that fits this form.
    pub fn flatten(&self, cx: &mut Context, item: &Item) -> Result<Vec<Value>> {
        Ok(match (self, item) {
            (Self::Tensor(_), Item::Tensor(value)) => vec![*value],
            (Self::AnyRank(_), &Item::Tensor(value)) => {
                let rank = cx.graph.scalar(cx.graph.rank(value) as i64)?;
                self.flatten(cx, &Item::AnyRank(AnyRank { rank, tensors: vec![value] }))?
            }
            (Self::AnyRank(outlines), Item::AnyRank(AnyRank { rank, tensors })) => {
                let mut values = vec![*rank];
                for outline in outlines {
                    let given = tensors.iter().copied().find(|&tensor| cx.graph.rank(tensor) == outline.1.len());
                    values.push(given.map_or_else(|| zeros(cx, outline), Ok)?);
                }
                values
            }
            (Self::List(..), Item::List(_, values)) => values.clone(),
            (Self::Ragged(..), Item::List(..) | Item::Ragged(_)) => {
                let Ragged { data, shapes, .. } = ragged::pack(cx, item)?;
                vec![data, shapes]
            }
            (Self::Map(_), &Item::Map { keys, values }) => vec![keys, values],
            (Self::Optional(None), _) => Vec::new(),
            (Self::Optional(Some(form)), Item::Optional { present, content: Some(content) }) => {
                [vec![*present], form.flatten(cx, content)?].concat()
            }
            // Zeros stand in for what is absent, and the first of them says so.
            (Self::Optional(_), Item::Optional { .. }) => {
                self.outlines().iter().map(|outline| zeros(cx, outline)).collect::<Result<_>>()?
            }
            (Self::Optional(Some(form)), _) => [vec![cx.graph.scalar(true)?], form.flatten(cx, item)?].concat(),
            _ => bail!(Internal, "a value does not fit its form"),
        })
    }

    /// The item that the next of `values` lay out.
    pub fn unflatten(&self, cx: &mut Context, values: &mut dyn Iterator<Item = Value>) -> Result<Item> {
        let mut next = || values.next().ok_or_else(|| error!(Internal, "a form lacks a tensor"));
        Ok(match self {
            Self::Tensor(_) => Item::Tensor(next()?),
            Self::AnyRank(outlines) => Item::AnyRank(AnyRank {
                rank: next()?,
                tensors: outlines.iter().map(|_| next()).collect::<Result<_>>()?,
            }),
            Self::List(dtype, outlines) => Item::List(*dtype, outlines.iter().map(|_| next()).collect::<Result<_>>()?),
            Self::Ragged(_, common) => Item::Ragged(Ragged { data: next()?, shapes: next()?, common: common.clone() }),
            Self::Map(_) => Item::Map { keys: next()?, values: next()? },
            Self::Optional(None) => Item::Optional { present: cx.graph.scalar(false)?, content: None },
            Self::Optional(Some(form)) => {
                Item::Optional { present: next()?, content: Some(Box::new(form.unflatten(cx, values)?)) }
            }
        })
    }

    /// The value that the next of a run's `tensors` lay out, with the text of its strings.
    pub fn assemble(&self, tensors: &mut dyn Iterator<Item = Tensor>, limits: &Limits) -> Result<OnnxValue> {
        let mut next = || tensors.next().ok_or_else(|| error!(Internal, "an output is missing"));
        let resolve = |tensor: Tensor| StringPool::resolve(&tensor, limits);
        Ok(match self {
            Self::Tensor(_) => OnnxValue::Tensor(resolve(next()?)?),
            Self::AnyRank(_) => bail!(Internal, "an output has several ranks"),
            Self::List(_, outlines) => {
                OnnxValue::Sequence(outlines.iter().map(|_| resolve(next()?)).collect::<Result<_>>()?)
            }
            Self::Ragged(..) => {
                OnnxValue::Sequence(unpack(&next()?, &next()?)?.into_iter().map(resolve).collect::<Result<_>>()?)
            }
            Self::Map(_) => OnnxValue::Map([resolve(next()?)?, resolve(next()?)?]),
            Self::Optional(None) => OnnxValue::Optional(None),
            Self::Optional(Some(form)) => {
                let present = next()?.bytes() != [0];
                OnnxValue::Optional(Some(Box::new(form.assemble(tensors, limits)?)).filter(|_| present))
            }
        })
    }
}

/// A stand-in for a tensor that is not there.
fn zeros(cx: &mut Context, (dtype, shape): &Outline) -> Result<Value> {
    let shape: Vec<_> = shape.iter().map(|dim| dim.clone().unwrap_or(Dim::ZERO)).collect();
    cx.graph.fill(Scalar::from_bits(*dtype, 0), &shape)
}
