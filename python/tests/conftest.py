import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def minilm() -> Path:
    """A folder with the hub's onnx/model.onnx and tokenizer.json."""
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", file) for file in ("onnx/model.onnx", "tokenizer.json")]
    return Path(paths[1]).parent
