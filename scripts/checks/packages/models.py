"""Puts the files that the programs need in a folder, so that they can run offline."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from .programs import SENTENCES


def _link(folder: Path, repository: str, files: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in files.items():
        if not (folder / name).exists():
            (folder / name).symlink_to(hf_hub_download(repository, source))


def minilm(models: Path) -> None:
    files = {name: name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    _link(models / "minilm", "Xenova/all-MiniLM-L6-v2", files | {"model.onnx": "onnx/model.onnx"})


def voice(models: Path) -> None:
    source = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
    _link(
        models / "piper", "rhasspy/piper-voices", {f"voice.{end}": f"{source}.{end}" for end in ("onnx", "onnx.json")}
    )


def speech(models: Path) -> None:
    """Two sentences with a pause between them, at 16 kHz."""
    if (models / "speech.npy").exists():
        return
    from piper import PiperVoice

    voice(models)
    chunks = list(PiperVoice.load(models / "piper/voice.onnx").synthesize(" ".join(SENTENCES[:2])))
    rate = chunks[0].sample_rate
    sound = np.concatenate([part for chunk in chunks for part in (chunk.audio_float_array, np.zeros(rate))])
    resampled = np.interp(np.arange(0, len(sound), rate / 16000), np.arange(len(sound)), sound)
    np.save(models / "speech.npy", resampled.astype(np.float32))


def _export(folder: Path, repository: str, task: str) -> None:
    if not (folder / "decoder_model_merged.onnx").exists():
        from optimum.exporters.onnx import main_export

        main_export(repository, folder, task=f"{task}-with-past", do_validation=False)


def t5(models: Path) -> None:
    _export(models / "t5", "google-t5/t5-small", "text2text-generation")


def whisper(models: Path) -> None:
    _export(models / "whisper", "openai/whisper-tiny", "automatic-speech-recognition")
    speech(models)


# The other programs' packages bring their own models.
FOR_PROGRAM: dict[str, Callable[[Path], None]] = {
    "fastembed": minilm,
    "piper": voice,
    "sentence_transformers": minilm,
    "silero_vad": speech,
    "t5": t5,
    "whisper": whisper,
}
