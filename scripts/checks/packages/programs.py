"""An ordinary use of each package. Nothing here knows of Frit.

usage: python -m scripts.checks.packages.programs NAME MODELS

For each line that it reads, it does the program's work, and prints the seconds and the answer as JSON.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

# An answer is a list of texts, which must be equal, and of arrays, which must be close.
Work: TypeAlias = Callable[[], list[Any]]

SENTENCES = [
    "The ferry leaves at seven, whatever the weather.",
    "She planted tomatoes along the south wall.",
    "A compiler sees the whole model before it runs, so it decides once what an interpreter decides on every call.",
    "Invoice 4821 is due on Friday.",
]
TEXTS = [" ".join(SENTENCES[index % 4 :][: 1 + index % 3]) for index in range(32)]


def rapidocr(models: Path) -> Work:
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (800, 220), "white")
    lines = [sentence for sentence in SENTENCES if len(sentence) < 60]
    ImageDraw.Draw(page).multiline_text((20, 20), "\n".join(lines), "black", ImageFont.load_default(30), spacing=30)
    folder = Path(rapidocr.__file__).with_name("models")
    paths = {f"{part.title()}.model_path": str(next(folder.glob(f"*_{part}_*.onnx"))) for part in ("det", "cls", "rec")}
    engine = rapidocr.RapidOCR(params=paths | {"Global.log_level": "error"})

    def work() -> list[Any]:
        found: Any = engine(np.array(page))
        assert list(found.txts) == lines, found.txts
        return [*found.txts, found.boxes, np.array(found.scores)]

    return work


def magika(models: Path) -> Work:
    from magika import Magika

    root = Path(__file__).parents[3]
    files = [root / name for name in ("README.md", "Cargo.toml", ".ci/run", "crates/frit/src/model.rs", "LICENSE-MIT")]
    contents, model = [path.read_bytes() for path in [*files, Path(__file__)]], Magika()

    def work() -> list[Any]:
        found = [model.identify_bytes(content) for content in contents]
        return [*(str(each.output.label) for each in found), np.array([each.score for each in found])]

    return work


def silero_vad(models: Path) -> Work:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, speech = load_silero_vad(onnx=True), torch.from_numpy(np.load(models / "speech.npy"))

    def work() -> list[Any]:
        spans = get_speech_timestamps(speech, model)
        assert spans
        return [json.dumps(spans), model.audio_forward(speech, 16000).numpy()]

    return work


def piper(models: Path) -> Work:
    from piper import PiperVoice, SynthesisConfig

    # Each runtime draws its own noise, so there is none.
    voice, config = PiperVoice.load(models / "piper/voice.onnx"), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(" ".join(SENTENCES[:2]), config)]


def fastembed(models: Path) -> Work:
    from fastembed import TextEmbedding

    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(models / "minilm"))
    return lambda: [np.array(list(model.embed(TEXTS, batch_size=8)))]


def sentence_transformers(models: Path) -> Work:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(models / "minilm"), backend="onnx")
    return lambda: [model.encode(TEXTS, batch_size=8)]


def t5(models: Path) -> Work:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(models / "t5"), ORTModelForSeq2SeqLM.from_pretrained(models / "t5")
    prompt = tokenizer(f"translate English to German: {SENTENCES[2]}", return_tensors="pt")
    return lambda: tokenizer.batch_decode(model.generate(**prompt, max_new_tokens=48))


def whisper(models: Path) -> Work:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(models / "whisper")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(models / "whisper")
    features = processor(np.load(models / "speech.npy"), sampling_rate=16000, return_tensors="pt").input_features
    return lambda: processor.batch_decode(model.generate(features, language="en", max_new_tokens=48))


PROGRAMS = {
    program.__name__: program
    for program in (rapidocr, magika, silero_vad, piper, fastembed, sentence_transformers, t5, whisper)
}


def main(name: str, models: str) -> None:
    # The packages print too.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    work = PROGRAMS[name](Path(models))
    for _ in sys.stdin:
        start = time.perf_counter()
        answer = work()
        seconds = time.perf_counter() - start
        runtime = sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0]
        answer = [item if isinstance(item, str) else item.tolist() for item in answer]
        print(json.dumps({"runtime": runtime, "seconds": seconds, "answer": answer}), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
