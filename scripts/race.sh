#!/usr/bin/env bash
# Races Frit against ONNX Runtime and OpenVINO on the CPU, after checking its answers.
#
# usage: scripts/race.sh [MODEL ...]
#
# The first run installs the peers into .venv and builds the models into .cache/zoo, which takes several GB.
# PYTHON names an interpreter that has requirements.txt already, ZOO another folder, and THREADS another count than 2.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ -z "${PYTHON:-}" ]; then
    PYTHON=.venv/bin/python
    [ -x "$PYTHON" ] || python3 -m venv .venv
    "$PYTHON" -m pip install --quiet -r scripts/requirements.txt
fi
[ $# -gt 0 ] || set -- chain minilm bert vit whisper_encoder resnet50
zoo=${ZOO:-.cache/zoo}
frit=${CARGO_TARGET_DIR:-target}/release/frit
cargo build --release -p frit-cli

cases=()
for model in "$@"; do
    if [ ! -e "$zoo/$model/test_data_set_0/output_0.pb" ]; then
        case $model in
            sam3_encoder | gcn) "$PYTHON" scripts/gpu_peers.py export "$model" "$zoo" ;;
            *) "$PYTHON" scripts/zoo.py "$zoo" "$model" ;;
        esac
    fi
    # A model that quantizes its activations as it runs turns a rounding difference into a whole step.
    if [ "$model" = minilm_int8 ]; then error=0.25; else error=2e-4; fi
    "$frit" verify --l2 "$error" "$zoo/$model"
    cases+=("$zoo/$model")
done
"$PYTHON" scripts/cpu_peers.py "${cases[@]}" --frit "$frit" --threads "${THREADS:-2}"
