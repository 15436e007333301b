//! A model before it is compiled.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use frit_formats::onnx::{CustomOperators, Import, OnnxModel, Specialization};
use frit_ir::{Limits, bail};

use crate::program::compile_within;
use crate::{CustomNode, Device, Kernel, Loader, Metadata, Operator, Port, Profile, Program, Result};

#[derive(Clone)]
pub(crate) enum Source {
    Onnx(Arc<OnnxModel>),
    Graph(Arc<frit_ir::Graph>),
}

/// A computation with its weights, from an ONNX file or a [`Graph`](crate::Graph). Cloning is cheap.
#[derive(Clone)]
pub struct Model {
    pub(crate) source: Source,
    pub(crate) operators: CustomOperators,
    inputs: Arc<[Port]>,
    overridable: Arc<[Port]>,
    pub(crate) outputs: Arc<[Port]>,
}

impl Model {
    /// Opens an ONNX file, and the external data beside it.
    ///
    /// The model keeps a private copy, so the files may be overwritten or deleted afterwards.
    ///
    /// # Errors
    /// When a file is missing, or is not what it should be.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        OnnxModel::open(path).map(Self::from_onnx)
    }

    /// Reads an ONNX file from memory, without copying it.
    ///
    /// # Errors
    /// When the bytes are not a model, or it has external data.
    pub fn from_bytes(model: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::from_parts(model, std::iter::empty::<(String, Vec<u8>)>())
    }

    /// Reads an ONNX file and its external data from memory. Each part has the file name that the model gives it.
    ///
    /// # Errors
    /// When the bytes are not a model, or a part is missing.
    pub fn from_parts(
        model: impl AsRef<[u8]> + Send + Sync + 'static,
        external: impl IntoIterator<Item = (impl Into<String>, impl AsRef<[u8]> + Send + Sync + 'static)>,
    ) -> Result<Self> {
        let mut loader = Loader::default();
        for (name, bytes) in external {
            loader.external_file(&name.into(), bytes);
        }
        loader.read(model)
    }

    /// What [`Model::from_parts`] takes to make it again, as it was when it was loaded. A graph that was built has none.
    #[expect(clippy::type_complexity, reason = "it mirrors the arguments of `from_parts`")]
    pub fn to_parts(&self) -> Option<(&[u8], impl Iterator<Item = (&Path, &[u8])>)> {
        let Source::Onnx(model) = &self.source else { return None };
        let external = model.files().external.iter().map(|(path, contents)| (path.as_path(), contents.bytes()));
        Some((model.files().model.bytes(), external))
    }

    pub(crate) fn from_onnx(model: OnnxModel) -> Self {
        let [inputs, overridable, outputs] = [model.inputs(), model.overridable_inputs(), model.outputs()]
            .map(|ports| ports.iter().cloned().map(Port).collect());
        Self {
            source: Source::Onnx(Arc::new(model)),
            operators: CustomOperators::default(),
            inputs,
            overridable,
            outputs,
        }
    }

    /// The inputs that a run needs.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The inputs that have a default. They are constants, unless a run gives them, which compiles a variant.
    pub fn overridable_inputs(&self) -> &[Port] {
        &self.overridable
    }

    /// The outputs.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// What an ONNX file says about itself.
    pub fn metadata(&self) -> Option<&Metadata> {
        if let Source::Onnx(model) = &self.source { Some(model.metadata()) } else { None }
    }

    /// Has `make` supply the operator for each node of this domain and name, in place of any that Frit has.
    ///
    /// ```no_run
    /// use frit::{DType, Model, Operator, Tensor};
    ///
    /// let mut model = Model::open("model.onnx")?;
    /// model.register_operator("com.example", "Cube", |node| {
    ///     let cube = Operator::new("cube", |inputs| {
    ///         let cubes = inputs[0].values::<f32>()?.iter().map(|x| x * x * x).collect();
    ///         Ok(vec![Tensor::new(inputs[0].shape(), cubes)?])
    ///     });
    ///     Ok(cube.with_output(DType::F32, node.input(0).map(|(_, shape)| shape).unwrap_or_default()))
    /// });
    /// # Ok::<(), frit::Error>(())
    /// ```
    pub fn register_operator(
        &mut self,
        domain: &str,
        name: &str,
        make: impl Fn(CustomNode<'_>) -> Result<Operator> + Send + Sync + 'static,
    ) {
        self.operators.register(domain, name, move |node| make(CustomNode(node)).map(Operator::into_kernel));
    }

    /// As [`Model::register_operator`], with a [kernel](crate::kernel) in place of work on the host.
    ///
    /// ```no_run
    /// let mut model = frit::Model::open("model.onnx")?;
    /// model.register_kernel("com.example", "Cube", |_| Ok(frit::Kernel::map("cube", |[x]| x * x * x)));
    /// # Ok::<(), frit::Error>(())
    /// ```
    pub fn register_kernel(
        &mut self,
        domain: &str,
        name: &str,
        make: impl Fn(CustomNode<'_>) -> Result<Kernel> + Send + Sync + 'static,
    ) {
        self.operators
            .register_expansion(domain, name, move |node, graph, inputs| make(CustomNode(node))?.add_to(graph, inputs));
    }

    /// Optimizes the model for a device and packs its weights. The program serves inputs of any size.
    ///
    /// Where the model's structure depends on its inputs (their rank, or axes that they give), the first run with each
    /// such structure compiles a variant that shares the weights.
    ///
    /// # Errors
    /// When the model is ill-formed or has operators that Frit lacks, or the device or the profile can't be had.
    pub fn compile(&self, device: Device, profile: Profile) -> Result<Program> {
        compile_within(self, device, profile, None)
    }

    /// Whether the compiler can prove that each row of the outputs' first axis depends only on that row of the inputs.
    ///
    /// Runs whose inputs differ only in their number of rows may then be joined into one. `false` may only mean that
    /// there is no proof.
    pub fn has_independent_rows(&self) -> bool {
        let graph = self.graph(&Specialization::default(), &Limits::default());
        graph.is_ok_and(|graph| frit_compiler::analysis::has_independent_rows(&graph))
    }

    /// Its graph, as the compiler gets it for inputs that fit `pins`.
    pub(crate) fn graph(&self, pins: &Specialization, limits: &Limits) -> Result<Arc<frit_ir::Graph>> {
        match &self.source {
            Source::Graph(graph) => Ok(Arc::clone(graph)),
            Source::Onnx(onnx) => match onnx.import(pins, &self.operators, limits)? {
                Import::Ready(imported) => Ok(Arc::new(imported.graph)),
                Import::Needs(_) => {
                    bail!(Unsupported, "the model's structure depends on its inputs: explain a run of it instead")
                }
            },
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.inputs).field("outputs", &self.outputs).finish_non_exhaustive()
    }
}

/// A model of a graph in the compiler's own form.
pub fn model_from_ir(graph: frit_ir::Graph) -> Result<Model> {
    graph.verify()?;
    let ports =
        |ports: &[frit_ir::Port]| ports.iter().map(|port| Port::of_graph(&port.name, graph.ty(port.value))).collect();
    let (inputs, outputs) = (ports(graph.inputs()), ports(graph.outputs()));
    let source = Source::Graph(Arc::new(graph));
    Ok(Model { source, operators: CustomOperators::default(), inputs, overridable: Arc::default(), outputs })
}
