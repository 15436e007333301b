//! Language models through the public API, on tiny GGUF files. `scripts/checks/language_models.py` compares the
//! architectures with transformers.

mod engine;
mod files;
mod gguf;
mod prompts;
