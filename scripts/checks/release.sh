#!/usr/bin/env bash
# Checks the Linux packages that `python -m scripts.release` has built, as machines without Rust would use them.
#
# usage: scripts/checks/release.sh FOLDER
#
# It needs x86-64 Linux with micromamba and user namespaces, and Debian's qemu-user and libc6-arm64-cross.
set -euo pipefail
dist=$(realpath "$1")
checkout=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_COMPILE=0 PIP_QUIET=1 ORT_DISABLE_TELEMETRY=1
unset PYTHONPATH

step() {
    echo "== ${SECONDS}s: $*" >&2
    "$@"
}

step python3 -m venv tools
step tools/bin/pip install auditwheel huggingface_hub onnxruntime
step micromamba create --quiet --yes --prefix ./lint --channel conda-forge actionlint
step lint/bin/actionlint "$checkout/.github/workflows/release.yml"

# Each package is given the tokens "[CLS] hello [SEP]", and must agree with ONNX Runtime.
mkdir root
tools/bin/python -c 'import shutil, huggingface_hub as hub
shutil.copyfile(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "root/model.onnx")'
cat >embed.py <<'PYTHON'
import sys
import numpy as np, onnxruntime

ids = np.array([[101, 7592, 102]])
feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
np.savez("root/inputs.npz", **feed)
np.save(sys.argv[1], onnxruntime.InferenceSession("root/model.onnx").run(None, feed)[0])
PYTHON
tools/bin/python embed.py expected.npy

matches() {
    rm -f root/found.npy
    step "$@"
    tools/bin/python -c 'import numpy as np
found, expected = np.load("root/found.npy"), np.load("expected.npy")
error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
print(f"error {error:.1e}")
assert error <= 2e-4'
}

for architecture in x86_64 aarch64; do
    step tools/bin/auditwheel show "$dist"/frit-*_$architecture.whl | tr '\n' ' ' | grep -o "tag: \"manylinux_2_17_$architecture\""
    tar -xf "$dist"/frit-[0-9]*-linux-$architecture.tar.gz
    tar -xf "$dist"/frit-ort-*-linux-$architecture.tar.gz
    library=$(echo frit-ort-*-$architecture/libonnxruntime.so.1)
    readelf --dyn-syms --wide "$library" | grep ' OrtGetApiBase$' >/dev/null
    newest=$(readelf --version-info "$library" | grep -o 'GLIBC_[0-9.]*' | sort --version-sort | tail -1)
    echo "$library needs $newest"
    printf '%s\n' "$newest" GLIBC_2.17 | sort --version-sort --check
done

step python3 -m venv user
step env PATH="$PWD/user/bin" pip install --only-binary :all: "$dist"/frit-*_x86_64.whl
matches env PATH="$PWD/user/bin" python -m frit.as_onnxruntime embed.py root/found.npy

step micromamba create --quiet --yes --no-pyc --prefix ./arm --platform linux-aarch64 --channel conda-forge python=3.11
step tools/bin/pip install --only-binary :all: --python-version 3.11 --target arm/lib/python3.11/site-packages \
    --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 "$dist"/frit-*_aarch64.whl
matches qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu arm/bin/python3.11 \
    -c 'import frit, runpy; frit.replace_onnxruntime(); runpy.run_path("embed.py")' root/found.npy

# The new root holds only the command, the model and its inputs.
cp frit-[0-9]*-x86_64/frit root/
matches unshare --map-root-user --root root /frit run model.onnx --inputs inputs.npz -o found.npy
matches qemu-aarch64 -cpu cortex-a72 frit-[0-9]*-aarch64/frit run root/model.onnx --inputs root/inputs.npz -o root/found.npy
echo "== ${SECONDS}s: every package works"
