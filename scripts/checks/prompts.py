"""Checks tokenizers against llama.cpp's cases, and its chat templates against transformers.

usage: python -m scripts.checks.prompts FRIT LLAMA_CPP CASES

It needs the `frit` package. `scripts.generators.language_models` writes CASES.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import transformers

import frit

VOCABULARIES = ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4"]
FAMILIES = ["llama-3", "mistral", "ministral", "smollm", "qwen", "gemma", "phi", "granite", "lfm2"]

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Zürich, or <any> other & 'so' on"},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "From today"},
        "unit": {"type": "string", "enum": ["C", "F"], "description": "Of temperature"},
    },
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}}]
CALL = {"name": "weather", "arguments": {"city": "Zürich", "days": [1, 2], "exact": True, "margin": 0.5}}
QUESTION = {"role": "user", "content": "  How warm is it?\n"}
TURNS = [
    QUESTION,
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nWhere? "},
    {"role": "user", "content": "Here."},
]
CALLING = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [{"id": "abcdefghi", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": '{"degrees": 21}'},
]
CHATS: list[tuple[list[Any], Any, dict[str, Any]]] = [
    ([QUESTION], None, {}),
    ([{"role": "system", "content": "Be brief."}, *TURNS], None, {}),
    (TURNS, None, {"enable_thinking": False}),
    ([QUESTION], TOOLS, {}),
    (CALLING, TOOLS, {}),
]


def vocabulary_cases(file: Path) -> Iterator[tuple[str, list[int]]]:
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=False):
        yield text, [int(word) for word in line.split()]


def check_vocabulary(command: str, file: Path) -> list[str]:
    """The last and longest text goes through the command line too."""
    cases, failures = list(vocabulary_cases(file)), []
    tokenizer = frit.Tokenizer(file)
    failures += [
        f"{text!r}: {tokenizer.encode(text)} is not {ids}" for text, ids in cases if tokenizer.encode(text) != ids
    ]
    done = subprocess.run(
        [command, "tokenize", file, "--json"], input=cases[-1][0].encode(), capture_output=True, check=True
    )
    return failures + ["the command line differs"] * (json.loads(done.stdout) != cases[-1][1])


def check_template(file: Path, folder: Path) -> list[str]:
    shutil.copy(file, folder / "chat_template.jinja")
    own, oracle, failures = frit.Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder), []
    for number, (messages, tools, variables) in enumerate(CHATS):
        if tools and "tools" not in file.read_text():
            continue
        try:
            expected = oracle.apply_chat_template(
                messages, tools, add_generation_prompt=True, tokenize=False, **variables
            )
        except jinja2.TemplateError:
            expected = None
        except TypeError:  # The template fails in Python too, so there is nothing to compare with.
            continue
        try:
            ids = own.encode_chat(messages, tools=tools, template_variables=variables)
        except frit.InvalidArgument as error:
            failures += [f"chat {number}: {error}"] * (expected is not None)
            continue
        if expected is None or ids != oracle.encode(expected, add_special_tokens=False):
            failures.append(f"chat {number}:\n{oracle.decode(ids)!r}\nis not\n{expected!r}")
    return failures


def main(command: str, llama_cpp: str, cases: str) -> None:
    models, results = Path(llama_cpp, "models"), {}
    templates = [
        file for file in sorted(models.glob("templates/*.jinja")) if any(name in file.name.lower() for name in FAMILIES)
    ]
    for name in VOCABULARIES:
        results[name] = check_vocabulary(command, models / f"ggml-vocab-{name}.gguf")
    with tempfile.TemporaryDirectory() as folder:
        for file in Path(cases, "llama").glob("*.json"):
            shutil.copy(file, folder)
        results |= {file.stem: check_template(file, Path(folder)) for file in templates}
    for name, failures in results.items():
        for failure in failures:
            print(f"{name}: {failure}")
    wrong = sum(map(bool, results.values()))
    print(f"of {len(VOCABULARIES)} vocabularies and {len(templates)} templates, {wrong} are wrong")
    sys.exit(wrong > 0 or not templates)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
