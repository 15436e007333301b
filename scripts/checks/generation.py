"""Check that the `generate` example picks the same tokens as transformers does.

usage: python -m scripts.checks.generation GENERATE MODEL

GENERATE is the example's executable, and MODEL the export that `zoo.py OUT smollm_decode` makes.
"""

import json
import re
import subprocess
import sys

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "What is the capital of France?"]
TOKENS = 48


def main(generate: str, export: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        whole = model.generate(**prompt, do_sample=False, max_new_tokens=TOKENS)[0].tolist()
        expected = whole[prompt["input_ids"].shape[1] :]
        command = [generate, export, hf_hub_download(REPOSITORY, "tokenizer.json"), question, str(TOKENS)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        actual = json.loads(re.findall(r"^tokens: (.*)", done.stderr, re.MULTILINE)[0])
        if actual != expected:
            sys.exit(f"{question}\nFrit:         {actual}\ntransformers: {expected}")
        print(f"{question} All {len(actual)} tokens are equal.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
