"""Time Frit against transformers on the whole of SAM 3, after checking that they agree.

FOLDER is a checkpoint. If it is empty or missing, it gets the full-size seeded one, which takes 3.4 GB.
The runtimes take turns. On a GPU, inputs and outputs stay on the device, and each timed run ends with a wait.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import Sam3Model

from scripts.generators.sam3_reference import (
    PADDING_LABEL,
    Tensors,
    make_config,
    make_image,
    make_prompt,
    moved,
    write_checkpoint,
)

OUTPUTS = ("pred_masks", "pred_boxes", "pred_logits", "presence_logits")
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
LARGEST_DIFFERENCE = 1e-3
"""In f32, for any element."""
RELATIVE_ERROR, PEER_FACTOR = 2e-2, 1.5
"""In 16 bits, an output is right within this relative L2 error, or within this many times that of transformers."""


def answer(model: Sam3Model, inputs: Tensors) -> Tensors:
    """The outputs in Meta's prompt form, which one padded box brings about."""
    pixels = inputs["pixel_values"]
    labels = torch.tensor([[PADDING_LABEL]], device=pixels.device)
    result = model(**inputs, input_boxes=pixels.new_zeros(1, 1, 4), input_boxes_labels=labels)
    return {name: result[name].float().cpu() for name in OUTPUTS}


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected).norm() / expected.double().norm())


def run_transformers(args: argparse.Namespace, model: Sam3Model, inputs: Tensors) -> tuple[Tensors, Tensors, float]:
    """Its outputs in f32 and in the chosen precision, which also warm it up, and its median time in milliseconds."""
    device = "cpu" if args.device == "cpu" else "cuda"
    inputs = moved(inputs, device)
    exact = own = answer(model.to(device), inputs)
    if args.precision != "f32":
        inputs["pixel_values"] = inputs["pixel_values"].to(DTYPES[args.precision])
        own = answer(model.to(DTYPES[args.precision]), inputs)
    samples = []
    for _ in range(args.runs):
        start = time.perf_counter()
        model(**inputs)  # With no boxes it skips the geometry encoder, so it does a little less than Frit.
        if device == "cuda":
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e3)
    return exact, own, statistics.median(samples)


def run_frit(args: argparse.Namespace, inputs: Tensors) -> tuple[Tensors, dict[str, float]]:
    """Its outputs, and the figures of `frit bench`."""
    with tempfile.TemporaryDirectory() as scratch:
        given, found = Path(scratch, "inputs.safetensors"), Path(scratch, "outputs.safetensors")
        save_file(inputs, given)
        job = [args.folder, "--inputs", given, "--device", args.device, "--precision", args.precision]
        job += ["--threads", str(args.threads)]
        subprocess.run([args.frit, "run", *job, "-o", found], check=True)
        figures = subprocess.check_output([args.frit, "bench", *job, "--runs", str(args.runs), "--json"])
        return {name: tensor.clone() for name, tensor in load_file(found).items()}, json.loads(figures)


def agree(found: Tensors, exact: Tensors, peer: Tensors, precision: str) -> bool:
    verdicts = []
    for name in OUTPUTS:
        if precision == "f32":
            error, bound = float((found[name] - exact[name]).abs().max()), LARGEST_DIFFERENCE
            print(f"{name:16} largest difference {error:.1e}")
        else:
            error, peers = relative_error(found[name], exact[name]), relative_error(peer[name], exact[name])
            bound = max(RELATIVE_ERROR, PEER_FACTOR * peers)
            print(f"{name:16} relative L2 error {error:.1e}, and {peers:.1e} in transformers")
        verdicts.append(found[name].shape == exact[name].shape and error <= bound)
    return all(verdicts)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--frit", default="target/release/frit", help="default: %(default)s")
    parser.add_argument("--device", choices=["cpu", "cuda", "wgpu"], default="cpu", help="on wgpu, the peer uses cuda")
    parser.add_argument("--precision", choices=DTYPES, default="f32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runs", type=int, help="timed runs of each (default: 1 on the CPU, 20 on a GPU)")
    args = parser.parse_args()
    args.runs = args.runs or (1 if args.device == "cpu" else 20)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    args.folder.mkdir(parents=True, exist_ok=True)
    if not any(args.folder.iterdir()):
        write_checkpoint(make_config("full", None), 0, args.folder, lambda *_: True)
    model = Sam3Model.from_pretrained(args.folder, attn_implementation="sdpa", dtype=torch.float32)
    side = model.config.image_size
    pixels = make_image(0, side, side).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
    inputs = {"pixel_values": pixels, **make_prompt(model.vocab_size)}
    exact, peer, peer_ms = run_transformers(args, model, inputs)
    print(f"transformers     {peer_ms:.1f} ms", flush=True)
    del model

    found, figures = run_frit(args, inputs)
    print(f"frit             {figures['median_ms']:.1f} ms, after {figures['load_ms']:.0f} ms to open and compile")
    print(f"speed-up         {peer_ms / figures['median_ms']:.2f} on {args.device} in {args.precision}")
    if figures["peak_mb"]:
        print(f"frit's peak      {figures['peak_mb'] * 2**20 / 1e9:.2f} GB of host memory")
    if not agree(found, exact, peer, args.precision):
        raise SystemExit("Frit disagrees with transformers")


if __name__ == "__main__":
    main()
