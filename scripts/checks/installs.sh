#!/usr/bin/env bash
# Installs the committed tree in each way that the manual gives, outside the checkout, and runs MiniLM on each install.
# It also packages the crates, and checks that `frit` by default needs no GPU, network or tokenizer crate.
#
# usage: scripts/checks/installs.sh [dev|release]
#
# The builds share one target folder: a temporary one, or CARGO_TARGET_DIR. That must hold no build of another commit,
# which `cargo install --git` would take for its own.
set -euo pipefail

profile=${1:-dev}
checkout=$(realpath "$(dirname "$0")/../..")
url=file://$checkout
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$scratch/target} MATURIN_PEP517_ARGS="--profile $profile --locked"
export PIP_DISABLE_PIP_VERSION_CHECK=1

step() {
    echo "== ${SECONDS}s: $*"
    "$@"
}

# Each install is given these tokens, "[CLS] hello [SEP]", and must agree with ONNX Runtime.
step python3 -m venv tools
step tools/bin/pip install --quiet --no-compile huggingface_hub onnxruntime
model=$(tools/bin/python -c 'from huggingface_hub import hf_hub_download as get
print(get("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))')
cat >embed.py <<'PYTHON'
import importlib, sys
import numpy as np

ids = np.array([[101, 7592, 102]])
feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
np.savez("inputs.npz", **feed)
print(*importlib.import_module(sys.argv[1]).InferenceSession(sys.argv[2]).run(None, feed)[0].ravel())
PYTHON
ORT_DISABLE_TELEMETRY=1 tools/bin/python embed.py onnxruntime "$model" >expected.txt

matches() {
    "$@" >found.txt
    tools/bin/python -c 'import numpy as np
np.testing.assert_allclose(np.loadtxt("found.txt"), np.loadtxt("expected.txt"), atol=1e-4)'
}

by_command() {
    "$1" run "$model" --inputs inputs.npz -o hidden.npy
    tools/bin/python -c 'import numpy as np; print(*np.load("hidden.npy").ravel())'
}

by_pip() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --no-compile "$2"
    matches "$1/bin/python" embed.py frit "$model"
    matches by_command "$1/bin/frit"
}

step cargo install --quiet --locked --profile "$profile" --root installed --git "$url" frit-cli
step matches by_command installed/bin/frit

cargo new --quiet --vcs none dependent
cat >dependent/src/main.rs <<'RUST'
use frit::{Device, Model, Profile, Tensor};

fn main() -> frit::Result<()> {
    let path = std::env::args().nth(1).expect("the model's path");
    let row = |values: [i64; 3]| Tensor::new(&[1, 3], values.to_vec());
    let outputs = Model::open(path)?.compile(Device::Cpu, Profile::default())?.session().run([
        ("input_ids", row([101, 7592, 102])?),
        ("attention_mask", row([1; 3])?),
        ("token_type_ids", row([0; 3])?),
    ])?;
    outputs.get("last_hidden_state")?.values::<f32>()?.iter().for_each(|value| print!("{value} "));
    Ok(())
}
RUST
manifest=(--quiet --manifest-path dependent/Cargo.toml)
step cargo add "${manifest[@]}" frit --git "$url"
step matches cargo run "${manifest[@]}" --profile "$profile" -- "$model"
cargo tree "${manifest[@]}" --target all --edges normal,build --prefix none >dependencies.txt
if grep -E '^(frit-(gpu|cuda|wgpu|tools)|cudarc|wgpu|naga|ash|ureq|reqwest|hyper|rustls|ring|tokenizers)[ -]' dependencies.txt; then
    echo "frit needs those crates with its default features" >&2
    exit 1
fi

step git clone --quiet "$url" clone
step tools/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./clone
step by_pip from-wheel wheels/frit-*-abi3-*.whl
step by_pip from-git "git+$url"

# These are never published, and a package can't depend on one that is not.
unpublished=(--exclude=frit-{examples,ort,ort-core,python,test-attribute})
step cargo package --quiet --workspace "${unpublished[@]}" --locked --manifest-path clone/Cargo.toml
echo "== ${SECONDS}s: every install works"
