"""Times decoding on an NVIDIA GPU: Frit, and PyTorch with a static cache under torch.compile and CUDA graphs.

usage: python -m scripts.benchmarks.gpu_decoding FRIT WORK [NAME...] [--tokenizer FOLDER] [--no-peer]

The models have the sizes of well-known ones, and seeded weights in bf16. They are written to WORK.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import torch
import transformers

PROMPT, NEW = 512, 128


def config(kind: str, width: int, hidden: int, layers: int, heads: int, **more: int) -> transformers.PreTrainedConfig:
    sizes = {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    common = {
        "num_key_value_heads": 8,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
    }
    return transformers.AutoConfig.for_model(kind, **sizes | common | {"bos_token_id": 1, "eos_token_id": 2} | more)


MODELS = {
    "llama_1b": config("llama", 2048, 8192, 16, 32),
    "qwen3_600m": config("qwen3", 1024, 3072, 28, 16, head_dim=128),
    "qwen2_1500m": config("qwen2", 1536, 8960, 28, 12, num_key_value_heads=2),
    "llama_3b": config("llama", 3072, 8192, 28, 24),
}


def seeded(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16)
    return model.eval()


@torch.no_grad()
def time_pytorch(name: str) -> float:
    model, cache = seeded(name), transformers.StaticCache(config=MODELS[name], max_cache_len=PROMPT + NEW)

    def following(tokens: torch.Tensor) -> torch.Tensor:
        best: torch.Tensor = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        return best

    compiled, speeds = torch.compile(following, mode="reduce-overhead", dynamic=False), []
    for _ in range(6):
        cache.reset()
        token = following(torch.randint(100, 40000, (1, PROMPT), device="cuda"))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(NEW):
            token = compiled(token).clone()
        torch.cuda.synchronize()
        speeds.append(NEW / (time.perf_counter() - start))
    return statistics.median(speeds[3:])


def time_frit(frit: str, folder: Path, *flags: str) -> tuple[float, float]:
    """Tokens a second, and the most megabytes that it takes from the GPU."""
    sizes = ["--prompt-tokens", "0", "--depth", str(PROMPT), "--new-tokens", str(NEW), "--runs", "9"]
    free = least = torch.cuda.mem_get_info()[0]
    words = [frit, "bench", str(folder), "--device", "cuda", "--precision", "bf16", "--json", *sizes, *flags]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            least = min(least, torch.cuda.mem_get_info()[0])
            time.sleep(0.2)
        return json.loads(process.communicate()[0])["tokens_per_s"], (free - least) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frit")
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", default=["llama_1b", "qwen3_600m"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--no-peer", action="store_true")
    a = parser.parse_intermixed_args()
    print(torch.cuda.get_device_name())
    print("| Model | bf16 | PyTorch | Ratio | Q4_K_M | MB in bf16 | MB in Q4_K_M |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in a.names:
        folder = a.work / name
        if not folder.exists():
            seeded(name).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(a.tokenizer).save_pretrained(folder)
        (whole, whole_mb), (small, small_mb) = (
            time_frit(a.frit, folder),
            time_frit(a.frit, folder, "--quantize", "Q4_K_M"),
        )
        peer = float("nan") if a.no_peer else time_pytorch(name)
        cells = [
            f"{whole:.0f}",
            f"{peer:.0f}",
            f"{whole / peer:.2f}",
            f"{small:.0f}",
            f"{whole_mb:.0f}",
            f"{small_mb:.0f}",
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
