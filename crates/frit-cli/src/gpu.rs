//! The commands that only a build with a GPU has.

use frit::gpu::Language;
use frit_tools::runner::{Runner, own_profile};
use frit_tools::{Result, kernels};

use crate::arguments::{Cache, Explain};
use crate::console;

pub fn cache(action: &Cache) -> Result<()> {
    console::result(match action {
        Cache::Info => kernels::cache_info()?,
        Cache::Clear => kernels::clear_cache()?,
    })
}

pub fn kernels(arguments: &Explain, language: Language) -> Result<()> {
    // The model is only opened for its inputs, and no device is asked for.
    let path = frit_tools::locate(&arguments.job.model)?;
    let settings = arguments.job.engine.settings(own_profile(&path)?)?;
    let model = Runner::open(&path, &settings.for_reference())?;
    let feed = crate::inputs(&arguments.job, &model, Some(&arguments.sizes))?;
    console::result(console::printable(kernels::sources(&model, &feed, language, settings.profile)?))
}
