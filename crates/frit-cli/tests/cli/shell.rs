//! Runs `frit` in a temporary folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use frit_formats::tensors::{self, Format};
use frit_ir::{Limits, Tensor};
use tempfile::TempDir;

pub const FRIT: &str = env!("CARGO_BIN_EXE_frit");

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub struct Shell(TempDir);

impl Shell {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A folder that holds `model.onnx`.
    pub fn with_model(model: impl AsRef<[u8]>) -> Self {
        let shell = Self::new();
        shell.write("model.onnx", model);
        shell
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn save(&self, name: &str, named: &[(&str, &Tensor)]) {
        let path = self.path(name);
        tensors::write(&path, Format::of(&path).unwrap(), named).unwrap();
    }

    pub fn load(&self, name: &str) -> Vec<(String, Tensor)> {
        tensors::read(&self.path(name), &Limits::default()).unwrap()
    }

    /// `frit` with the words of `line` as its arguments. On Linux, its address space is capped at 4 GiB.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(if cfg!(target_os = "linux") { "sh" } else { FRIT });
        if cfg!(target_os = "linux") {
            command.args(["-c", r#"ulimit -v 4194304 && exec "$0" "$@""#, FRIT]);
        }
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command
    }

    pub fn frit(&self, line: &str) -> Done {
        self.command(line).output().unwrap().into()
    }
}

#[derive(Debug)]
pub struct Done {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Done {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Done {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }

    /// The status is 1, there is no result, and the error has all these words.
    #[track_caller]
    pub fn fails(self, causes: &[&str]) {
        assert!(self.status == Some(1) && self.stdout.is_empty() && self.stderr.contains("error: "), "{self:?}");
        self.says(causes);
    }

    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{:?} lacks one of {words:?}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }
}
