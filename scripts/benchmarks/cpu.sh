#!/usr/bin/env bash
# Times Frit against ONNX Runtime and OpenVINO on the CPU, after checking its answers.
#
# usage: scripts/benchmarks/cpu.sh [MODEL ...]
#
# The first run installs the peers into .venv and builds the models into .cache/zoo, which takes several GB.
# PYTHON names an interpreter that has requirements.txt already, ZOO another folder, and THREADS another count than 2.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ -z "${PYTHON:-}" ]; then
    PYTHON=.venv/bin/python
    [ -x "$PYTHON" ] || python3 -m venv .venv
    "$PYTHON" -m pip install --quiet -r scripts/requirements.txt
fi
[ $# -gt 0 ] || set -- minilm bert vit whisper_encoder resnet50
zoo=${ZOO:-.cache/zoo}
frit=${CARGO_TARGET_DIR:-target}/release/frit
cargo build --release -p frit-cli

build() {
    [ ! -e "$zoo/$1/test_data_set_0/output_0.pb" ] || return 0
    case $1 in
        sam3_encoder | gcn) "$PYTHON" -m scripts.benchmarks.gpu_peers export "$1" "$zoo" ;;
        *) "$PYTHON" -m scripts.generators.zoo "$zoo" "$1" ;;
    esac
}

cases=()
for model in "$@"; do
    build "$model"
    if [[ $model == *_int8 ]]; then
        build "${model%_int8}"
        "$PYTHON" -m scripts.checks.quantized "$frit" "$zoo/$model" "$zoo/${model%_int8}"
    else
        "$frit" verify --l2 2e-4 "$zoo/$model"
    fi
    cases+=("$zoo/$model")
done
"$PYTHON" -m scripts.benchmarks.cpu_peers "${cases[@]}" --frit "$frit" --threads "${THREADS:-2}"
