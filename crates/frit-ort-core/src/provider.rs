//! Execution providers, and the devices that they stand for.

use std::collections::BTreeMap;
use std::str::FromStr;

use frit::{Device, Precision, Profile};

use crate::{Code, Error, Result};

/// The provider of [`Device::Cpu`].
pub const CPU: &str = "CPUExecutionProvider";
/// The provider of [`Device::Cuda`].
pub const CUDA: &str = "CUDAExecutionProvider";
/// The provider of [`Device::Wgpu`].
pub const WEBGPU: &str = "WebGpuExecutionProvider";

/// The options that Frit follows, or that ask for what it does anyway.
const HARMLESS_OPTIONS: &[&str] = &[
    "device_id",
    "gpu_mem_limit",
    "use_tf32",
    "use_arena",
    "arena_extend_strategy",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
];

/// The CPU's provider, after CUDA's if that can be used. WebGPU serves only by name, as it may be a slow emulation.
pub fn available_providers() -> &'static [&'static str] {
    #[cfg(feature = "cuda")]
    if frit_cuda::is_usable() {
        return &[CUDA, CPU];
    }
    &[CPU]
}

/// An execution provider that a caller asks for.
#[derive(Clone, Debug)]
pub struct Provider {
    /// Such as [`CUDA`].
    pub name: String,
    /// Its options.
    pub options: BTreeMap<String, String>,
}

impl Provider {
    /// One with no options.
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), options: BTreeMap::new() }
    }

    /// The device that it names.
    ///
    /// # Errors
    /// When Frit has no such provider, or its `device_id` is no number.
    pub fn placement(&self) -> Result<Placement> {
        let number = number(&self.options, "device_id")?.unwrap_or(0);
        let device = match &*self.name {
            CPU => Device::Cpu,
            CUDA => Device::Cuda(number),
            WEBGPU => Device::Wgpu(number),
            _ => return Err(Error::new(Code::EpFail, format!("Frit has only {CUDA}, {WEBGPU}, {CPU}"))),
        };
        Ok(Placement { device, options: self.options.clone() })
    }
}

/// A device, with the options of the provider that named it.
#[derive(Clone, Debug)]
pub struct Placement {
    /// Where the model runs.
    pub device: Device,
    /// The provider's options.
    pub options: BTreeMap<String, String>,
}

impl Placement {
    /// The name of the device's provider.
    pub fn provider(&self) -> &'static str {
        match self.device {
            Device::Cuda(_) => CUDA,
            Device::Wgpu(_) => WEBGPU,
            _ => CPU,
        }
    }

    /// Changes `profile` where the options say so.
    pub(crate) fn apply(&self, profile: &mut Profile) -> Result<()> {
        let uses_tf32 = self.options.get("use_tf32").is_some_and(|on| on == "1" || on.eq_ignore_ascii_case("true"));
        if uses_tf32 && self.provider() == CUDA {
            profile.precision = Precision::Tf32;
        }
        // ONNX Runtime spells "no limit" as the largest number.
        let limit = number(&self.options, "gpu_mem_limit")?.filter(|limit| (1..usize::MAX).contains(limit));
        profile.memory_limit = limit.or(profile.memory_limit);
        Ok(())
    }

    /// A warning for each option that would change ONNX Runtime's results or speed, and that Frit ignores.
    pub(crate) fn ignored(&self) -> impl Iterator<Item = String> {
        let ignored = self.options.iter().filter(|(key, _)| !HARMLESS_OPTIONS.contains(&key.as_str()));
        ignored.map(|(key, value)| format!("Frit ignores the option {key} = {value:?} of {}", self.provider()))
    }
}

fn number(options: &BTreeMap<String, String>, key: &str) -> Result<Option<usize>> {
    let parse = |text: &String| {
        usize::from_str(text)
            .map_err(|_| Error::invalid(format!("the provider option {key} must be a whole number, not {text:?}")))
    };
    options.get(key).map(parse).transpose()
}
