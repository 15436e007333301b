"""Check `frit segment` as a user runs it, against transformers, Pillow and pycocotools.

usage: python -m scripts.checks.segment FRIT CHECKPOINT

CHECKPOINT is a tiny one from sam3_reference.py. Downloads come from a stand-in for the hub on the loopback interface.
"""

import hashlib
import json
import os
import shutil
import string
import subprocess
import sys
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as coco
from safetensors.torch import load_file, save_file
from transformers import CLIPTokenizer, Sam3ImageProcessor, Sam3Model

from scripts.generators.sam3_reference import BOS, CONTEXT, EOS, PADDING_LABEL, make_image

FRIT, CHECKPOINT = (Path(argument).resolve() for argument in sys.argv[1:3])
WIDTH, HEIGHT = 301, 127
TEXT = "Yellow  school BUS"
COMMIT = "c" * 40
TOKEN = "test-token"


def make_tokenizer() -> CLIPTokenizer:
    """CLIP's, with a vocabulary that fits the tiny model."""
    merges = [("l", "l"), ("o", "o"), ("b", "u"), ("bu", "s</w>")]
    pieces = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase] + list(map("".join, merges))
    markers = {"<|startoftext|>": BOS % 256, "<|endoftext|>": EOS % 256}
    pieces += [f"unused{index}" for index in range(256 - len(pieces) - len(markers))]
    return CLIPTokenizer(vocab={piece: index for index, piece in enumerate(pieces)} | markers, merges=merges)


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `model` as the gated repository `owner/gated`. The weights' first download breaks halfway."""

    downloads: list[str]

    def do_HEAD(self) -> None:
        self.answer()

    def do_GET(self) -> None:
        self.downloads.append(self.path.rpartition("/")[2])
        body = self.answer()
        breaks = self.path.endswith(".safetensors") and "Range" not in self.headers
        self.wfile.write(body[: len(body) // 2] if breaks else body)

    def answer(self) -> bytes:
        repository, _, name = self.path.replace(COMMIT, "main").partition("/resolve/main/")
        file, body = Path("model", name), b""
        if repository != "/owner/gated":
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, headers = 403 if "Authorization" in self.headers else 401, {"X-Error-Code": "GatedRepo"}
        elif not file.is_file():
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        else:
            whole = file.read_bytes()
            status, headers = 200, {"ETag": hashlib.sha256(whole).hexdigest(), "X-Repo-Commit": COMMIT}
            start = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
            if start:
                status, headers["Content-Range"] = 206, f"bytes {start}-{len(whole) - 1}/{len(whole)}"
            body = whole[start:]
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Segment(unittest.TestCase):
    """Each test runs in a new folder, which has `photo.png` and the checkpoint `model`."""

    def setUp(self) -> None:
        folder = self.enterContext(tempfile.TemporaryDirectory())
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(folder)
        shutil.copytree(CHECKPOINT, "model")
        make_tokenizer().save_pretrained("model")
        self.photo = Image.fromarray(make_image(0, HEIGHT, WIDTH).numpy())
        self.photo.save("photo.png")
        self.environment = {"HF_HOME": "home", "HF_HUB_OFFLINE": "1"}

    def frit(self, *words: str, status: int = 0) -> subprocess.CompletedProcess[str]:
        done = subprocess.run([FRIT, *words], env=self.environment, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def segment(self, *words: str, picture: str = "photo.png", model: str = "model") -> dict[str, Any]:
        return json.loads(self.frit("segment", picture, *words, "--model", model, "--json").stdout)

    def fails(self, causes: list[str], *words: str, picture: str = "photo.png", model: str = "model") -> None:
        done = self.frit("segment", picture, *words, "--model", model, status=1)
        self.assertEqual(done.stdout, "")
        for cause in causes:
            self.assertIn(cause, done.stderr.partition("error: ")[2])

    @torch.no_grad()
    def expect(self, found: dict[str, Any], text: str, boxes: list[list[int]], labels: list[int]) -> None:
        """Compares with all the candidates of transformers. The resized pictures may differ by a level here and there."""
        model = Sam3Model.from_pretrained("model", dtype=torch.float32)
        processor = Sam3ImageProcessor(size=dict.fromkeys(("height", "width"), model.config.image_size))
        inputs = dict(make_tokenizer()(text, padding="max_length", max_length=CONTEXT, return_tensors="pt"))
        if boxes:
            start, end = (torch.tensor(boxes).view(1, -1, 2, 2) / torch.tensor([WIDTH, HEIGHT])).unbind(2)
            inputs["input_boxes"] = torch.cat([(start + end) / 2, end - start], -1)
            inputs["input_boxes_labels"] = torch.tensor([labels])
        result = model(pixel_values=processor(self.photo, return_tensors="pt").pixel_values, **inputs)
        (expected,) = processor.post_process_instance_segmentation(result, 0.0, target_sizes=[(HEIGHT, WIDTH)])

        scores = [instance["score"] for instance in found["instances"]]
        np.testing.assert_allclose(scores, expected["scores"].sort(descending=True).values, atol=2e-3)
        for instance in found["instances"]:
            distance, index = (expected["boxes"] - torch.tensor(instance["box"])).abs().amax(1).min(0)
            self.assertLess(distance, 0.5)
            left, top, width, height = instance["bbox"]
            np.testing.assert_allclose([left, top, left + width, top + height], instance["box"], atol=1e-3)
            mask = coco.decode(instance["segmentation"])
            self.assertLess((mask != expected["masks"][index].numpy()).mean(), 5e-3)
            self.assertEqual(coco.encode(mask)["counts"].decode(), instance["segmentation"]["counts"])
            self.assertEqual(mask.sum(), instance["area"])

    def test_every_kind_of_prompt_matches_transformers(self) -> None:
        every = ("--threshold", "0")
        self.expect(self.segment(TEXT, *every), TEXT, [[0, 0, 0, 0]], [PADDING_LABEL])
        self.expect(self.segment(TEXT, *every, "--prompt-form", "transformers"), TEXT, [], [])
        both = self.segment(TEXT, *every, "--box", "20,30,210,90", "--negative-box", "-9,5,60,50")
        self.expect(both, TEXT, [[20, 30, 210, 90], [0, 5, 60, 50]], [1, 0])
        self.expect(self.segment(*every, "--box", "20,30,210,90"), "visual", [[20, 30, 210, 90]], [1])

    def test_the_threshold_chooses_what_is_listed_and_drawn(self) -> None:
        best, second, *_ = self.segment(TEXT, "--threshold", "0")["instances"]
        threshold = str((best["score"] + second["score"]) / 2)
        self.assertEqual(self.segment(TEXT, "--threshold", threshold, "-o", "out.png")["instances"], [best])
        changed = (np.array(Image.open("out.png")) != np.array(self.photo)).any(2)
        mask = coco.decode(best["segmentation"]).astype(bool)
        self.assertGreater(changed[mask].sum(), 0.99 * mask.sum() - 1)
        self.assertLess(changed[~mask].sum(), 2 * (WIDTH + HEIGHT) + 600, "only the box and its score are outside")
        done = self.frit("segment", "photo.png", TEXT, "--model", "model", "--threshold", threshold)
        self.assertEqual(len(done.stdout.splitlines()), 2)
        self.assertRegex(done.stderr, "(?s)compiling.*encoding.*looking for.*found 1 instance ")

    def shows(self, name: str, expected: Image.Image, levels: float = 0, out: str = "out.png") -> None:
        """With nothing found, the picture that is written is the one that the model saw."""
        self.segment(TEXT, "--threshold", "1", "-o", out, picture=name)
        found, wanted = (np.array(picture.convert("RGB"), float) for picture in (Image.open(out), expected))
        self.assertEqual(found.shape, wanted.shape, name)
        self.assertLessEqual(np.abs(found - wanted).mean(), levels, name)

    def test_pictures_are_read_as_they_are_shown(self) -> None:
        for mode, name in [("RGB", "jpg"), ("L", "jpg"), ("CMYK", "jpg"), ("RGB", "webp"), ("L", "png"), ("P", "png")]:
            self.photo.convert(mode).save(f"{mode}.{name}", progressive=mode == "RGB")
            self.shows(f"{mode}.{name}", Image.open(f"{mode}.{name}"), levels=0 if name == "png" else 2)
        gray = self.photo.convert("L")
        Image.fromarray(np.array(gray).astype(np.uint16) * 257).save("deep.png")
        self.shows("deep.png", gray)
        layer = Image.merge("RGBA", (*self.photo.split(), ImageOps.mirror(gray)))
        for name in ("clear.png", "clear.webp"):
            layer.save(name, lossless=True)
            self.shows(name, Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer), levels=0.1)
        for turn, name in [(6, "jpg"), (8, "webp"), (3, "png"), (5, "png")]:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = turn
            self.photo.save(f"turned.{name}", exif=exif)
            self.shows(f"turned.{name}", ImageOps.exif_transpose(Image.open(f"turned.{name}")), levels=2)
        self.shows(shutil.copy("photo.png", "misnamed.jpg"), self.photo, out="out.webp")
        self.shows("L.png", gray, levels=5, out="out.jpg")
        Image.new("RGB", (1, 1)).save("dot.png")
        self.assertTrue(self.segment(TEXT, "--threshold", "0", "-o", "out.png", picture="dot.png")["instances"])

    def test_each_fault_is_named(self) -> None:
        self.fails(["the prompt is empty"], " ")
        self.fails(["too long", "31 tokens", "30"], "bus " * 31)
        self.fails(["outside the picture"], "--box", f"{WIDTH},0,400,10")
        self.fails(["absent.png"], TEXT, picture="absent.png")
        self.fails(["not a JPEG, PNG or WebP"], TEXT, picture="model/config.json")
        self.fails(["no folder absent"], TEXT, "-o", "absent/out.png")
        self.fails(["not a SAM 3 checkpoint"], TEXT, model="absent")
        Image.new("RGB", (20_000, 1)).save("wide.png")
        self.fails(["16384 pixels a side"], TEXT, "-o", "out.webp", picture="wide.png")
        boxes = [["--box", edges] for edges in ("1,2,3", "9,9,4,4", "0.1,0.1,0.5,0.5")]
        for wrong in (*boxes, ["--threshold", "30"], ["-o", "out.gif"]):
            self.frit("segment", "photo.png", TEXT, "--model", "model", *wrong, status=2)

        Path("model/frit.toml").write_text('memory_limit = "1KiB"')
        self.fails(["memory"], TEXT)
        self.segment(TEXT, "--memory-limit", "1GiB", "--strict")
        Path("model/frit.toml").unlink()
        name, weights = "detector_model.text_projection.bias", load_file(CHECKPOINT / "model.safetensors")
        save_file(weights | {name: torch.zeros(5)}, "model/model.safetensors")
        self.fails([name, "f32[5]"], TEXT)
        del weights[name]
        save_file(weights, "model/model.safetensors")
        self.fails(["no tensor", name], TEXT)
        Path("model/tokenizer.json").unlink()
        self.fails(["tokenizer.json"], TEXT)

    def serve(self) -> ThreadingHTTPServer:
        Hub.downloads = []
        server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        self.environment = {"HF_HOME": "home", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        return server

    def test_a_refused_download_says_how_to_get_access(self) -> None:
        self.serve()
        page = f"ask for access at {self.environment['HF_ENDPOINT']}/owner/gated"
        self.fails(["is gated", page, "HF_TOKEN", "no token was sent"], TEXT, model="hf:owner/gated")
        self.fails(["does not exist", "HF_TOKEN"], TEXT, model="hf:owner/absent")
        self.assertIn(page, self.frit("explain", "hf:owner/gated", status=1).stderr)
        self.environment["HF_TOKEN"] = "another"
        self.fails([page, "the token that was sent has no access"], TEXT, model="hf:owner/gated")
        self.environment["HF_TOKEN"] = TOKEN
        Path("model/model.safetensors").unlink()
        self.fails(['no "model.safetensors"'], TEXT, model="hf:owner/gated")

    def test_a_checkpoint_is_downloaded_once(self) -> None:
        server = self.serve()
        self.environment["HF_TOKEN"] = TOKEN
        Path("model/frit.toml").write_text("threads = 1")
        expected = self.segment(TEXT)
        self.assertEqual(self.segment(TEXT, model="hf:owner/gated"), expected)
        self.assertEqual(json.loads(self.frit("bench", "hf:owner/gated", "--runs", "1", "--json").stdout)["threads"], 1)
        self.assertEqual(Hub.downloads, ["config.json", "tokenizer.json", "frit.toml", *["model.safetensors"] * 2])
        server.shutdown()
        server.server_close()
        self.assertEqual(self.segment(TEXT, model="hf:owner/gated"), expected)

    def test_a_sharded_detector_in_16_bits_is_downloaded_and_matches(self) -> None:
        for dtype in (torch.float16, torch.bfloat16):
            Sam3Model.from_pretrained(CHECKPOINT, dtype=dtype).save_pretrained("model", max_shard_size="400KB")
            Path("model/model.safetensors").unlink(missing_ok=True)
            self.serve()
            self.environment |= {"HF_TOKEN": TOKEN, "HF_HOME": str(dtype)}
            found = self.segment(TEXT, "--threshold", "0", "--prompt-form", "transformers", model="hf:owner/gated")
            self.expect(found, TEXT, [], [])
            self.environment["HF_HUB_OFFLINE"] = "1"
            self.frit("explain", "hf:owner/gated")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
