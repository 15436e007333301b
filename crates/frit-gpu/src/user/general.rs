//! A kernel with loops, shared memory and barriers, whose tensors have declared shapes.

use std::any::Any;
use std::sync::Arc;

use frit_ir::{Context, CustomOp, Dim, Graph, Limits, Op, Result, Results, Shared, Signature, Sizes, Tensor};
use frit_ir::{TensorType, Value, bail, ensure};

use super::{Launch, Queue, element_count};
use crate::backend::DeviceTensor;
use crate::lang::Kernel;

/// Whether a kernel may write to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It only reads it.
    Input,
    /// It may read and write it.
    Output,
}

/// What a kernel's code needs from a launch, in terms of the names in its tensors' shapes.
#[derive(Clone, Debug, Default)]
pub struct Declared {
    /// One for each buffer.
    pub tensors: Vec<(Role, TensorType)>,
    /// One for each parameter.
    pub arguments: Vec<Dim>,
}

/// A kernel that checks every index. It is also an operator, which a GPU launches.
pub struct General {
    name: Arc<str>,
    kernel: Kernel,
    signature: Signature,
    declared: Declared,
    groups: Dim,
}

/// A kernel's sizes in terms of a graph's.
pub struct Instance {
    /// Its tensors and its parameters.
    pub declared: Declared,
    /// The number of workgroups.
    pub groups: Dim,
}

impl Declared {
    /// The types of the inputs or of the outputs.
    pub fn types(&self, role: Role) -> impl Iterator<Item = &TensorType> + Clone {
        self.tensors.iter().filter(move |(own, _)| *own == role).map(|(_, ty)| ty)
    }

    /// What stands for each input and each output, in the order of the kernel's buffers.
    pub fn in_order<'a, T>(&self, inputs: &'a [T], outputs: &'a [T]) -> Result<Vec<&'a T>> {
        for (role, given, noun) in [(Role::Input, inputs.len(), "inputs"), (Role::Output, outputs.len(), "outputs")] {
            let declared = self.types(role).count();
            ensure!(given == declared, Input, "the number of {noun} is {given}, but must be {declared}");
        }
        let (mut inputs, mut outputs) = (inputs.iter(), outputs.iter());
        let next = |(role, _): &(Role, _)| if *role == Role::Input { inputs.next() } else { outputs.next() };
        Ok(self.tensors.iter().filter_map(next).collect())
    }

    /// How messages speak of the tensor at `position`.
    fn label(&self, position: usize) -> String {
        let role = self.tensors[position].0;
        let number = self.tensors[..position].iter().filter(|(other, _)| *other == role).count();
        format!("{} {number}", if role == Role::Input { "input" } else { "output" })
    }

    /// A size that has a name which is no axis of the tensors that `counts`, if there is one.
    fn undetermined<'a>(&'a self, groups: &'a Dim, counts: impl Fn(Role) -> bool) -> Option<&'a Dim> {
        let axes = || self.tensors.iter().flat_map(|(role, ty)| ty.shape.iter().map(move |dim| (*role, dim)));
        let is_unknown = |symbol: &_| !axes().any(|(role, dim)| counts(role) && dim.as_symbol() == Some(symbol));
        axes().map(|(_, dim)| dim).chain(&self.arguments).chain([groups]).find(|dim| dim.any_symbol(is_unknown))
    }
}

impl General {
    /// `kernel`, with this many workgroups in each launch.
    pub fn new(name: &str, kernel: Kernel, declared: Declared, groups: Dim) -> Result<Self> {
        ensure!(kernel.interface().checked, Internal, "a user's kernel must check its indices");
        ensure!(declared.types(Role::Output).next().is_some(), Invalid, "it has no output");
        if let Some(dim) = declared.undetermined(&groups, |_| true) {
            bail!(Invalid, "the size {dim} has a name that is not the length of any tensor's axis");
        }
        Ok(Self { name: name.into(), signature: kernel.signature(), kernel, declared, groups })
    }

    /// The kernel that `op` launches, if it is one.
    pub fn of(op: &Op) -> Option<&Self> {
        let Op::Custom { operator, .. } = op else { return None };
        (&*operator.0 as &dyn Any).downcast_ref()
    }

    /// Its code.
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    /// A launch on these tensors, whose shapes give the names their values.
    pub fn launch(&self, queue: &Queue, inputs: &[&DeviceTensor], outputs: &[&DeviceTensor]) -> Result<Launch> {
        let (tensors, mut sizes) = (self.declared.in_order(inputs, outputs)?, Sizes::default());
        let pairs = || self.declared.tensors.iter().zip(&tensors);
        pairs().try_for_each(|((_, ty), tensor)| sizes.learn(&ty.shape, tensor.shape()))?;
        for (position, ((role, ty), tensor)) in pairs().enumerate() {
            let (label, dtype) = (|| self.declared.label(position), tensor.dtype());
            ensure!(dtype == ty.dtype, Input, "{} holds {dtype}, but must be {ty}", label());
            sizes.check(&ty.shape, tensor.shape()).and_then(|()| element_count(tensor)).context(label)?;
            // The proof that all threads reach each barrier assumes that inputs do not change.
            let uses = tensors.iter().filter(|other| other.buffer().starts_with(tensor.buffer())).count();
            ensure!(*role == Role::Input || uses == 1, Input, "{} is given twice: read the output instead", label());
        }
        let word = |dim: &Dim| {
            let value = sizes.value(dim)?;
            u32::try_from(value).or_else(|_| bail!(Shape, "the size {dim} is {value}, which is not a u32"))
        };
        let arguments = self.declared.arguments.iter().map(word).collect::<Result<Vec<_>>>()?;
        let buffers: Vec<_> = tensors.iter().map(|tensor| tensor.buffer().clone()).collect();
        let groups = word(&self.groups)? as usize;
        queue.prepare(&self.name, (self.signature, &self.kernel), groups, &buffers, &arguments)
    }

    /// Its sizes where the inputs have these shapes.
    pub fn instance<'a>(&self, shapes: impl Iterator<Item = &'a [Dim]>) -> Instance {
        let axes = self.declared.types(Role::Input).zip(shapes).flat_map(|(ty, shape)| ty.shape.iter().zip(shape));
        // A name of the graph's may also be one of the kernel's, so each first becomes a name that neither has.
        let stand_in =
            |(position, (name, length))| [name, &Dim::from(&*format!("\0{position}")), length].map(Dim::clone);
        let names: Vec<_> = axes.filter(|(name, _)| name.as_symbol().is_some()).enumerate().map(stand_in).collect();
        let step = |dim: &Dim, from: usize| {
            dim.substitute(&|part| names.iter().find(|name| name[from] == *part).map(|name| name[from + 1].clone()))
        };
        let mut instance = Instance { declared: self.declared.clone(), groups: self.groups.clone() };
        let Declared { tensors, arguments } = &mut instance.declared;
        for dim in tensors.iter_mut().flat_map(|(_, ty)| &mut ty.shape).chain(arguments).chain([&mut instance.groups]) {
            *dim = step(&step(dim, 0), 1);
        }
        instance
    }

    /// Adds it to `graph`, and gives its outputs.
    pub fn add_to(self: &Arc<Self>, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        if let Some(dim) = self.declared.undetermined(&self.groups, |role| role == Role::Input) {
            bail!(Invalid, "the size {dim} has a name that is not the length of any input's axis");
        }
        let declared = self.declared.types(Role::Input);
        let (given, wanted) = (inputs.len(), declared.clone().count());
        ensure!(given == wanted, Invalid, "the number of inputs is {given}, but must be {wanted}");
        for (number, (ty, found)) in declared.zip(inputs.iter().map(|&input| graph.ty(input))).enumerate() {
            let fits = (found.dtype, found.rank()) == (ty.dtype, ty.rank());
            ensure!(fits, Invalid, "input {number} is {found}, but must be {ty}");
        }
        let Instance { declared, groups } = self.instance(inputs.iter().map(|&input| graph.shape(input)));
        for (number, (ty, &input)) in declared.types(Role::Input).zip(inputs).enumerate() {
            for (length, found) in ty.shape.iter().zip(graph.shape(input).to_vec()) {
                graph.require_equal(&found, length, format_args!("input {number} must be {ty}"))?;
            }
        }
        for dim in declared.arguments.iter().chain([&groups]) {
            let otherwise = format_args!("the size {dim} is not a u32");
            graph.require_at_most(&Dim::ZERO, dim, otherwise)?;
            graph.require_at_most(dim, &i64::from(u32::MAX).into(), otherwise)?;
        }
        let results = Results { types: declared.types(Role::Output).cloned().collect(), defines: Vec::new() };
        let operator = Shared(Arc::clone(self) as Arc<dyn CustomOp>);
        Ok(graph.add(Op::Custom { operator, results }, inputs)?.outputs().collect())
    }
}

impl CustomOp for General {
    fn name(&self) -> &str {
        &self.name
    }

    fn run(&self, _: &[Tensor], _: &Limits) -> Result<Vec<Tensor>> {
        let name = &self.name;
        bail!(Unsupported, "kernel {name:?} is not elementwise, so it needs a GPU, and tensors that the GPU can bind")
    }

    /// The host cannot compute it ahead.
    fn is_pure(&self) -> bool {
        false
    }
}
