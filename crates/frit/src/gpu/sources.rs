//! The source code of the kernels that a model compiles to.

use std::str::FromStr;

use frit_gpu::Capabilities;
use frit_gpu::backend::Listing;
use frit_ir::bail;

use crate::{AsInput, Device, Error, Model, Profile, Program, Result, StepInfo};

/// A language that kernels are printed in. It parses from `cuda`, `wgsl` or `msl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Language {
    /// CUDA C.
    Cuda,
    /// WGSL.
    Wgsl,
    /// The Metal Shading Language, as `wgpu` makes it from WGSL. It needs the cargo feature `wgpu`.
    Msl,
}

impl FromStr for Language {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cuda" => Ok(Self::Cuda),
            "wgsl" => Ok(Self::Wgsl),
            "msl" => Ok(Self::Msl),
            _ => bail!(Invalid, "language {text:?} is not cuda, wgsl or msl"),
        }
    }
}

impl Language {
    /// The language that is printed first.
    pub(crate) fn printed(self) -> frit_gpu::Language {
        if self == Self::Cuda { frit_gpu::Language::Cuda } else { frit_gpu::Language::Wgsl }
    }

    /// This language's form of what was printed first.
    pub(crate) fn translate(self, source: String) -> Result<String> {
        match self {
            #[cfg(feature = "wgpu")]
            Self::Msl => frit_wgpu::to_msl(&source),
            #[cfg(not(feature = "wgpu"))]
            Self::Msl => bail!(Unsupported, "this build of Frit has no MSL: build it with the cargo feature `wgpu`"),
            Self::Cuda | Self::Wgsl => Ok(source),
        }
    }
}

/// One generated kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelSource {
    /// What it computes and how, for people.
    pub operation: String,
    /// The nodes of the model in the first step that uses it.
    pub origins: Vec<String>,
    /// Its code, which stands alone.
    pub source: String,
}

impl Model {
    /// The distinct kernels that a typical GPU would run, at any sizes. This needs no GPU.
    ///
    /// The inputs only matter where they choose a [variant](Model::compile).
    ///
    /// # Errors
    /// As [`Model::compile`], and when the inputs do not fit the model.
    pub fn kernel_sources<N: AsRef<str>, I: AsInput>(
        &self,
        language: Language,
        profile: Profile,
        inputs: impl AsRef<[(N, I)]>,
    ) -> Result<Vec<KernelSource>> {
        let listing = Listing { capabilities: Capabilities::typical(language.printed()), precision: profile.precision };
        let program = Program::with_backend(self.clone(), Device::Reference, Some(Box::new(listing)), profile, None)?;
        let source = |StepInfo { operation, origins, kernel, .. }| {
            Ok(KernelSource { operation, origins, source: language.translate(kernel)? })
        };
        program.session().explain(inputs, 0)?.steps.into_iter().map(source).collect()
    }
}
