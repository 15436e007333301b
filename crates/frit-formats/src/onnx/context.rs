//! The state of an import, as an operator's function sees it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use frit_ir::{
    Context as _, CustomOp, DType, Dim, Graph, Limits, Op, Result, Results, Shared, TensorType, Value, bail, ensure,
    error,
};
use rustc_hash::FxHashMap;

use super::item::Item;
use super::ops::{self, Importer};
use super::shape_inference::ShapeInference;
use super::specialization::guards::OpenAxis;
use super::specialization::guesses::{Guesses, Site};
use super::syntax::{Attribute, Body, Function, Node, Opsets, Weight};
use super::{CustomOperators, MAX_NESTING, Needs, OnnxModel, Specialization, custom};

/// How many nodes the functions and unrolled loops of a model may add to those in its file.
pub(super) const MAX_EXPANSION: usize = 500_000;

/// What all the graphs of one import share.
pub(super) struct Job<'m> {
    pub model: &'m OnnxModel,
    pub pins: &'m Specialization,
    pub custom: &'m CustomOperators,
    pub limits: &'m Limits,
    /// What would have let a failed node be imported.
    pub needs: RefCell<Needs>,
    pub open_axes: RefCell<Vec<OpenAxis>>,
    pub guesses: Guesses,
    /// How many more nodes may be imported.
    pub budget: Cell<usize>,
}

#[derive(Clone)]
pub(super) enum Binding<'m> {
    /// It becomes a constant in each graph that reads it.
    Weight(&'m Weight),
    Item(Item),
}

type Attributes<'m> = Vec<(&'m str, &'m Attribute)>;

/// What the nodes of one ONNX graph or function can see.
pub(super) struct Scope<'m> {
    pub names: FxHashMap<&'m str, Binding<'m>>,
    /// The attributes of the call to the function that they are in.
    arguments: Attributes<'m>,
    opsets: &'m Opsets,
    pub site: Site,
    depth: usize,
    /// Whether they run repeatedly, so that a guess about data could be right only some of the time.
    pub in_loop: bool,
    /// How often they have been [copied for different ranks](Context::fork).
    pub forks: usize,
}

impl Scope<'_> {
    /// An empty scope in the same function, and as deep.
    pub fn beside(other: &Self) -> Self {
        Self { names: FxHashMap::default(), arguments: other.arguments.clone(), ..*other }
    }
}

/// The node that is being imported.
#[derive(Default)]
pub(super) struct Call<'m> {
    pub inputs: Vec<Option<Item>>,
    pub attributes: Attributes<'m>,
    /// The positions of those that its operator has looked at.
    pub read: RefCell<Vec<usize>>,
    pub label: Option<Arc<str>>,
    pub site: Site,
    outputs: &'m [String],
    opset: i64,
}

impl Call<'_> {
    /// The same node, for a graph in which its inputs mean nothing.
    pub fn without_inputs(&self) -> Self {
        let (attributes, label) = (self.attributes.clone(), self.label.clone());
        Self { inputs: Vec::new(), attributes, read: RefCell::default(), label, ..*self }
    }
}

/// A graph that is being built, and the node that is being added to it.
pub(crate) struct Context<'m> {
    pub graph: Graph,
    pub(super) known: ShapeInference,
    pub(super) job: &'m Job<'m>,
    pub(super) scope: Scope<'m>,
    pub(super) call: Call<'m>,
}

/// The current node.
impl Context<'_> {
    /// The version of its domain.
    pub fn opset(&self) -> i64 {
        self.call.opset
    }

    /// The bounds on what may be computed during the import.
    pub fn limits(&self) -> &Limits {
        self.job.limits
    }

    /// The number of its inputs, counting those that are left out by an empty name.
    pub fn input_count(&self) -> usize {
        self.call.inputs.len()
    }

    /// An input of any kind.
    pub fn item(&self, index: usize) -> Result<Item> {
        self.call.inputs.get(index).cloned().flatten().ok_or_else(|| error!(Invalid, "input {index} is missing"))
    }

    /// A tensor input that may be left out.
    pub fn optional(&self, index: usize) -> Result<Option<Value>> {
        let item = self.call.inputs.get(index).and_then(Option::as_ref);
        item.map(Item::tensor).transpose().context(|| format!("input {index}"))
    }

    /// A tensor input.
    pub fn input(&self, index: usize) -> Result<Value> {
        self.optional(index)?.ok_or_else(|| error!(Invalid, "input {index} is missing"))
    }

    /// All its inputs, which are one or more tensors.
    pub fn inputs(&self) -> Result<Vec<Value>> {
        (0..self.input_count().max(1)).map(|index| self.input(index)).collect()
    }

    /// The number of its outputs, counting those that are left out by an empty name.
    pub fn output_count(&self) -> usize {
        self.call.outputs.len()
    }

    /// Whether it names this output.
    pub fn wants(&self, output: usize) -> bool {
        self.call.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    /// Adds a computation on the host. A length of `None` is only known once it has run.
    pub fn host(
        &mut self,
        operator: Arc<dyn CustomOp>,
        inputs: &[Value],
        outputs: Vec<(DType, Vec<Option<Dim>>)>,
    ) -> Result<Vec<Value>> {
        let results = self.declare(outputs);
        Ok(self.graph.add(Op::Custom { operator: Shared(operator), results }, inputs)?.outputs().collect())
    }

    /// Types with a new symbol for each length of `None`.
    pub(super) fn declare(&self, types: Vec<(DType, Vec<Option<Dim>>)>) -> Results {
        let mut defines = Vec::new();
        let mut fresh = || {
            defines.push(self.graph.fresh_count());
            Dim::from(defines[defines.len() - 1].clone())
        };
        let types = types
            .into_iter()
            .map(|(dtype, shape)| TensorType::new(dtype, shape.into_iter().map(|dim| dim.unwrap_or_else(&mut fresh))))
            .collect();
        Results { types, defines }
    }
}

/// Walking through graphs.
impl<'m> Context<'m> {
    pub(super) fn new(job: &'m Job<'m>) -> Self {
        let mut graph = Graph::new();
        graph.set_flexible_broadcast(job.pins.is_cautious);
        let (names, arguments, site) = Default::default();
        let scope = Scope { names, arguments, site, opsets: &job.model.opsets, depth: 0, in_loop: false, forks: 0 };
        Self { graph, known: ShapeInference::new(job.pins.is_cautious), job, scope, call: Call::default() }
    }

    /// An empty scope for a graph attribute of the current node.
    fn inner_scope(&self) -> Result<Scope<'m>> {
        ensure!(
            self.scope.depth < MAX_NESTING,
            Unsupported,
            "graphs and function calls are nested deeper than the limit of {MAX_NESTING}, or a function calls itself"
        );
        Ok(Scope { depth: self.scope.depth + 1, site: self.call.site, ..Scope::beside(&self.scope) })
    }

    /// What the current scope has of these names.
    pub(super) fn visible(&self, names: &[&'m str]) -> Vec<(&'m str, Binding<'m>)> {
        names.iter().filter_map(|&name| Some((name, self.scope.names.get(name)?.clone()))).collect()
    }

    fn binding(&self, name: &str) -> Result<&Binding<'m>> {
        self.scope.names.get(name).ok_or_else(|| error!(Invalid, "no node, input or initializer defines {name:?}"))
    }

    fn lookup(&mut self, name: &'m str) -> Result<Item> {
        match self.binding(name)?.clone() {
            Binding::Item(item) => Ok(item),
            Binding::Weight(weight) => {
                let item = Item::Tensor(weight.add_to(&mut self.graph, self.job.limits)?);
                self.scope.names.insert(name, Binding::Item(item.clone()));
                Ok(item)
            }
        }
    }

    /// Adds the nodes of a graph attribute to this graph, and gives its outputs.
    pub fn inline(&mut self, body: &'m Body, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let mut scope = self.inner_scope()?;
        scope.names.extend(self.visible(&body.captured_names()));
        self.within(scope, |cx| cx.bind_inputs(body, inputs).and_then(|()| cx.run(body)))
    }

    fn within<T>(&mut self, scope: Scope<'m>, action: impl FnOnce(&mut Self) -> T) -> T {
        let outer = (std::mem::replace(&mut self.scope, scope), std::mem::take(&mut self.call));
        let result = action(self);
        (self.scope, self.call) = outer;
        self.graph.set_origin(self.call.label.clone());
        result
    }

    /// Names a subgraph's inputs. Those after the given ones must have initializers.
    fn bind_inputs(&mut self, body: &'m Body, inputs: Vec<Item>) -> Result<()> {
        let (wanted, given) = (body.inputs.len(), inputs.len());
        let has_weight = |name: &str| body.weights.iter().any(|weight| weight.0 == name);
        let fits = given <= wanted && body.inputs[given..].iter().all(|port| has_weight(&port.name));
        ensure!(fits, Invalid, "its graph takes {wanted} inputs, but is given {given}");
        let names = body.inputs.iter().map(|port| port.name.as_str());
        self.scope.names.extend(names.zip(inputs.into_iter().map(Binding::Item)));
        Ok(())
    }

    /// Adds `body`'s nodes, in a scope that has its inputs and captures, and gives its outputs.
    pub(super) fn run(&mut self, body: &'m Body) -> Result<Vec<Item>> {
        for (name, weight) in body.weights.iter().rev() {
            self.scope.names.entry(name).or_insert(Binding::Weight(weight));
        }
        self.spend()?;
        self.run_from(body, 0)
    }

    /// As [`Context::run`], once the nodes before `first` have been added.
    pub(super) fn run_from(&mut self, body: &'m Body, first: usize) -> Result<Vec<Item>> {
        for (position, node) in body.nodes.iter().enumerate().skip(first).filter(|(_, node)| node.is_needed) {
            self.spend()?;
            if let Some((name, varying)) = self.read_of_any_rank(node) {
                self.begin(node)?;
                return self.fork(body, position, name, &varying);
            }
            self.node(node).map_err(|error| match self.scope.depth {
                // Naming every enclosing node would bury the cause.
                4.. if node.bodies().next().is_some() || self.job.model.functions.contains_key(&node.operator) => error,
                _ => error.context(self.describe(node)),
            })?;
        }
        body.outputs.iter().map(|port| self.lookup(&port.name)).collect()
    }

    fn spend(&self) -> Result<()> {
        let Some(left) = self.job.budget.get().checked_sub(1) else {
            bail!(Unsupported, "functions and loops add more nodes to the model than the limit of {MAX_EXPANSION}");
        };
        self.job.budget.set(left);
        if left % 256 == 0 { self.job.limits.check_time() } else { Ok(()) }
    }

    /// The node's label and the types of its first inputs.
    fn describe(&self, node: &Node) -> String {
        let describe = |input: &Option<Item>| match input {
            Some(Item::Tensor(value)) => self.graph.ty(*value).to_string(),
            Some(Item::AnyRank(_)) => "a tensor of several ranks".into(),
            Some(Item::Optional { .. }) => "optional".into(),
            Some(Item::Map { .. }) => "map".into(),
            Some(_) => "sequence".into(),
            None => "_".into(),
        };
        let types: Vec<_> = self.call.inputs.iter().take(8).map(describe).collect();
        if types.is_empty() { node.label.to_string() } else { format!("{} on {}", node.label, types.join(", ")) }
    }

    fn node(&mut self, node: &'m Node) -> Result<()> {
        self.begin(node)?;
        let job = self.job;
        let tensors = |values: Vec<Value>| values.into_iter().map(Item::Tensor).collect();
        let outputs: Vec<Item> = if let Some(factory) = job.custom.find(&node.operator) {
            tensors(custom::import(self, factory)?)
        } else if let Some(function) = job.model.functions.get(&node.operator) {
            self.call_function(function)?
        } else {
            let operator = ops::find(&node.operator);
            let outputs = match operator
                .ok_or_else(|| error!(Unsupported, "unsupported operator: {}", node.operator))?
                .importer
            {
                Importer::One(import) => vec![Item::Tensor(import(self)?)],
                Importer::Many(import) => tensors(import(self)?),
                Importer::Items(import) => import(self)?,
            };
            self.refuse_unread_attributes(&node.operator)?;
            outputs
        };
        for (index, name) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let item = match outputs.get(index) {
                // The compiler knows quantized weights by their bytes.
                Some(&Item::Tensor(value)) if self.is_dequantized_matrix(value) => Item::Tensor(value),
                Some(Item::Tensor(value)) => Item::Tensor(self.folded(*value)?),
                Some(item @ Item::AnyRank(_)) if !self.scope.in_loop => Item::Tensor(self.one_rank(index, item)?),
                Some(item) => item.clone(),
                None => bail!(Unsupported, "output {index} is asked for, but there are only {}", outputs.len()),
            };
            self.scope.names.insert(name, Binding::Item(item));
        }
        Ok(())
    }

    /// Makes `node` the current one.
    fn begin(&mut self, node: &'m Node) -> Result<()> {
        let label = Some(node.label.clone());
        self.graph.set_origin(label.clone());
        let site = self.scope.site.inside(std::ptr::from_ref(node));
        self.call = Call { label, site, outputs: &node.outputs, ..Call::default() };
        self.call.opset = match self.scope.opsets.get(&node.operator.domain) {
            Some(&version) => version,
            None if node.operator.domain.is_empty() => bail!(Invalid, "the model names no opset for this operator"),
            None => 1,
        };
        for name in &node.inputs {
            let given = !name.is_empty() && self.scope.names.contains_key(name.as_str());
            // Only a function's input that its caller left out has no binding.
            let input = if given { Some(self.lookup(name)?) } else { None };
            self.call.inputs.push(input);
        }
        let resolve = |(name, attribute): &'m (String, Attribute)| match attribute {
            Attribute::Reference(outer) => {
                self.scope.arguments.iter().find(|argument| argument.0 == outer).map(|argument| (&**name, argument.1))
            }
            _ => Some((&**name, attribute)),
        };
        self.call.attributes = node.attributes.iter().filter_map(resolve).collect();
        Ok(())
    }

    fn call_function(&mut self, function: &'m Function) -> Result<Vec<Item>> {
        let (wanted, given) = (function.body.inputs.len(), self.input_count());
        ensure!(given <= wanted, Invalid, "the function takes {wanted} inputs, but is given {given}");
        let defaults = function.defaults.iter().map(|(name, attribute)| (name.as_str(), attribute));
        let arguments = self.call.attributes.iter().copied().chain(defaults).collect();
        let inputs = function.body.inputs.iter().zip(&self.call.inputs);
        let names =
            inputs.filter_map(|(port, item)| Some((port.name.as_str(), Binding::Item(item.clone()?)))).collect();
        let scope = Scope { names, arguments, opsets: &function.opsets, ..self.inner_scope()? };
        self.within(scope, |cx| cx.run(&function.body))
    }
}
