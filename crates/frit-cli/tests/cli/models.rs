//! Writes small ONNX models, well formed or not. The numbers are those of the fields in ONNX's schema.

use frit_formats::onnx::write_tensor;
use frit_ir::Tensor;

pub const F32: u64 = 1;
pub const I64: u64 = 7;
pub const BOOL: u64 = 9;
pub const F16: u64 = 10;

/// A protobuf message.
#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn new() -> Message {
    Message::default()
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 128 {
            self.0.push(value as u8 | 128);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn field(self, field: u64, contents: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(contents.as_ref().len() as u64);
        message.0.extend(contents.as_ref());
        message
    }

    /// Adds a graph to a node's attributes.
    pub fn subgraph(self, name: &str, graph: &Graph) -> Self {
        self.field(5, new().field(1, name).field(6, &graph.0).number(20, 5))
    }
}

/// A node, from `"Add a b -> sum"`.
pub fn node(text: &str) -> Message {
    let (call, outputs) = text.split_once("->").unwrap();
    let mut words = call.split_whitespace();
    let node = new().field(4, words.next().unwrap());
    let node = words.fold(node, |node, input| node.field(1, input));
    outputs.split_whitespace().fold(node, |node, output| node.field(2, output))
}

/// A tensor's type, with axes such as `"batch 3"`.
pub fn tensor_type(element: u64, axes: &str) -> Message {
    let axis = |word: &str| word.parse().map_or_else(|_| new().field(2, word), |length| new().number(1, length));
    let shape = axes.split_whitespace().fold(new(), |shape, word| shape.field(1, axis(word)));
    new().field(1, new().number(1, element).field(2, shape))
}

pub fn sequence_type(element: Message) -> Message {
    new().field(4, new().field(1, element))
}

pub fn optional_type(element: Message) -> Message {
    new().field(9, new().field(1, element))
}

#[derive(Clone, Default)]
pub struct Graph(Message);

impl Graph {
    /// A graph of these nodes, as [`node`] spells them.
    pub fn of(nodes: &[&str]) -> Self {
        nodes.iter().fold(Self::default(), |graph, text| graph.node(node(text)))
    }

    pub fn node(self, node: Message) -> Self {
        Self(self.0.field(1, node))
    }

    pub fn weight(self, name: &str, tensor: &Tensor) -> Self {
        Self(self.0.field(5, write_tensor(name, tensor)))
    }

    /// A weight of two `f32`s that are kept in another file.
    pub fn external_weight(self, name: &str, location: &str) -> Self {
        let entry = new().field(1, "location").field(2, location);
        Self(self.0.field(5, new().number(1, 2).number(2, F32).field(8, name).field(13, entry).number(14, 1)))
    }

    pub fn typed_input(self, name: &str, ty: Message) -> Self {
        Self(self.0.field(11, new().field(1, name).field(2, ty)))
    }

    pub fn typed_output(self, name: &str, ty: Message) -> Self {
        Self(self.0.field(12, new().field(1, name).field(2, ty)))
    }

    pub fn input(self, name: &str, element: u64, axes: &str) -> Self {
        self.typed_input(name, tensor_type(element, axes))
    }

    pub fn output(self, name: &str, element: u64, axes: &str) -> Self {
        self.typed_output(name, tensor_type(element, axes))
    }

    pub fn model(self) -> Message {
        new().number(1, 8).field(7, self.0).field(8, new().number(2, 18))
    }
}

/// `y = relu(x w)`, with `x` of `[batch, 2]`.
pub fn dense() -> Message {
    let weight = Tensor::new(&[2, 2], vec![1f32, -1.0, 2.0, 0.5]).unwrap();
    let graph = Graph::of(&["MatMul x w -> h", "Relu h -> y"]).weight("w", &weight);
    graph.input("x", F32, "batch 2").output("y", F32, "batch 2").model()
}

/// `y = -w`, with `w` in another file.
pub fn external(location: &str) -> Message {
    Graph::of(&["Neg w -> y"]).external_weight("w", location).output("y", F32, "2").model()
}

/// The external data of [`external`].
pub fn one_and_two() -> Vec<u8> {
    [1f32, 2.0].map(f32::to_le_bytes).concat()
}

/// A loop that negates `x` for ever, on its way to `y`. Both are still to be declared.
pub fn endless_loop() -> Graph {
    let body = Graph::of(&["Identity go -> again", "Neg old -> new"]);
    let body = body.input("i", I64, "").input("go", BOOL, "").input("old", F32, "");
    let body = body.output("again", BOOL, "").output("new", F32, "");
    let graph = Graph::default().node(node("Loop trips yes x -> y").subgraph("body", &body));
    graph.weight("trips", &Tensor::scalar(i64::MAX)).weight("yes", &Tensor::scalar(true))
}
