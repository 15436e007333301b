#!/usr/bin/env bash
# Makes a Python environment with PyTorch and transformers, for the checks that compare Frit with them.
#
# usage: scripts/torch_env.sh FOLDER
#
# PyPI's PyTorch brings about 5 GB of CUDA libraries on Linux. With micromamba, conda-forge's CPU build serves instead.
set -euo pipefail
folder=$(realpath -m "$1")

if [ ! -x "$folder/bin/python" ]; then
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --no-pyc --prefix "$folder" --channel conda-forge \
            python=3.11 pip pytorch-cpu=2.13 torchvision
    else
        python3 -m venv "$folder"
    fi
fi
"$folder/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check \
    -r "$(dirname "$0")/requirements-torch.txt"
