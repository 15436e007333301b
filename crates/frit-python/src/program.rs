//! A compiled model that any number of Python threads may run at once.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use frit::{Device, Outputs};
use frit_ort_core::Session;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::arrays::{self, Dense};
use crate::call::released;
use crate::errors::Raise;
use crate::fork;
use crate::model::{Described, describe};
use crate::options::RunOptions;

struct Shared {
    /// Each call that is under way holds a clone.
    session: Arc<Session>,
    /// The [`fork::count`] of the process that made the last such clone.
    forks: usize,
}

#[pyclass(frozen, module = "frit._native")]
pub struct Program {
    device: Device,
    /// Locked only under the GIL and around no Python code, so that no fork finds it locked.
    shared: Mutex<Shared>,
    #[cfg(feature = "gpu")]
    spares: crate::gpu::Spares,
}

impl Program {
    pub fn new(session: Session) -> Self {
        Self {
            device: session.program().device(),
            shared: Mutex::new(Shared { session: Arc::new(session), forks: fork::count() }),
            #[cfg(feature = "gpu")]
            spares: Default::default(),
        }
    }

    fn shared(&self, _: Python<'_>) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads what never changes. `read` must run no Python code.
    fn read<T>(&self, py: Python<'_>, read: impl FnOnce(&Session) -> T) -> T {
        read(&self.shared(py).session)
    }

    /// The session. A forked child shares its parent's, unless the fork cut off a call, which may have held a lock of it.
    fn session(&self, py: Python<'_>) -> PyResult<Arc<Session>> {
        fork::claim(self.device).raise()?;
        let inherited = Some(self.shared(py))
            .filter(|shared| shared.forks != fork::count() && Arc::strong_count(&shared.session) > 1);
        if let Some(old) = inherited.map(|shared| Arc::clone(&shared.session)) {
            let session = released(py, || old.recompiled())?.raise()?;
            self.shared(py).session = Arc::new(session);
        }
        let mut shared = self.shared(py);
        shared.forks = fork::count();
        Ok(Arc::clone(&shared.session))
    }

    /// Does a run without the GIL.
    fn running<T: Send>(
        &self,
        py: Python<'_>,
        options: Option<&RunOptions>,
        run: impl FnOnce(&Session, Option<&frit_ort_core::RunOptions>) -> frit_ort_core::Result<T> + Send,
    ) -> PyResult<T> {
        let (session, options) = (self.session(py)?, options.map(|options| &options.0));
        #[cfg(feature = "gpu")]
        if options.is_some_and(frit_ort_core::RunOptions::shrinks_arena) {
            self.spares.clear();
        }
        released(py, || run(&session, options))?.raise()
    }
}

fn into_arrays(py: Python<'_>, outputs: Outputs) -> PyResult<Vec<Bound<'_, PyAny>>> {
    outputs.into_vec().into_iter().map(|data| arrays::from_data(py, data)).collect()
}

#[pymethods]
impl Program {
    fn device(&self) -> String {
        self.device.to_string()
    }

    fn provider(&self, py: Python<'_>) -> (&'static str, BTreeMap<String, String>) {
        self.read(py, |session| (session.placement().provider(), session.placement().options.clone()))
    }

    fn threads(&self, py: Python<'_>) -> Option<usize> {
        self.read(py, |session| session.program().profile().threads)
    }

    fn outputs(&self, py: Python<'_>) -> PyResult<Vec<Described>> {
        describe(&self.read(py, |session| session.outputs().to_vec()))
    }

    fn output_positions(&self, py: Python<'_>, names: Vec<PyBackedStr>) -> PyResult<Vec<usize>> {
        let find = |session: &Session| names.iter().map(|name| session.output_position(name)).collect::<Result<_, _>>();
        self.read(py, find).raise()
    }

    /// Raises unless an input has this name.
    fn check_input(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.read(py, |session| session.input(name).map(drop)).raise()
    }

    fn takes_as_scalar(&self, py: Python<'_>, name: &str, shape: Vec<usize>) -> bool {
        self.read(py, |session| session.takes_as_scalar(name, &shape))
    }

    fn gives_only_numbers(&self, py: Python<'_>) -> bool {
        self.read(py, Session::gives_only_numbers)
    }

    fn profiling_start(&self, py: Python<'_>) -> u64 {
        self.read(py, Session::profiling_start)
    }

    fn end_profiling(&self, py: Python<'_>) -> PyResult<Option<PathBuf>> {
        self.running(py, None, |session, _| session.end_profiling())
    }

    /// Every output, or `None` without running unless `feed` is a `dict` of arrays that can be read in place.
    fn run_dense<'py>(
        &self,
        feed: &Bound<'py, PyAny>,
        options: Option<&RunOptions>,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let (py, Ok(feed)) = (feed.py(), feed.cast::<PyDict>()) else { return Ok(None) };
        let mut arrays = Vec::with_capacity(feed.len());
        for (name, value) in feed {
            let (Ok(name), Some(array)) = (name.extract::<PyBackedStr>(), Dense::of(&value)?) else { return Ok(None) };
            arrays.push((name, array));
        }
        let inputs = arrays.iter().map(|(name, array)| {
            Ok((&**name, array.view().map_err(|error| error.context(format_args!("input {:?}", &**name)))?))
        });
        let inputs = inputs.collect::<frit::Result<Vec<_>>>().raise()?;
        into_arrays(py, self.running(py, options, |session, options| session.run_in_place(inputs, options))?).map(Some)
    }

    /// Every output, from copies of inputs that are row-major arrays, lists of them, or pairs of a map's keys and values.
    fn run<'py>(&self, feed: &Bound<'py, PyDict>, options: Option<&RunOptions>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (mut names, mut values) = (Vec::<PyBackedStr>::new(), Vec::new());
        for (name, value) in feed {
            names.push(name.extract()?);
            values.push(crate::objects::to_data(&value)?);
        }
        let inputs = names.iter().map(|name| &**name).zip(values).collect();
        into_arrays(feed.py(), self.running(feed.py(), options, |session, options| session.run(inputs, options))?)
    }

    /// Every output, left on the GPU that the inputs are on.
    #[cfg(feature = "gpu")]
    fn run_on_device(
        &self,
        py: Python<'_>,
        feed: Vec<(String, Py<crate::gpu::DeviceArray>)>,
        options: Option<&RunOptions>,
    ) -> PyResult<Vec<crate::gpu::DeviceArray>> {
        let inputs: Vec<_> = feed.iter().map(|(name, array)| (name.as_str(), array.get())).collect();
        self.running(py, options, |session, options| session.run_with(options, |run| self.spares.run(run, &inputs)))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if fork::is_lost(self.device) {
            let shared = self.shared.get_mut().unwrap_or_else(PoisonError::into_inner);
            std::mem::forget(Arc::clone(&shared.session));
            #[cfg(feature = "gpu")]
            std::mem::forget(std::mem::take(&mut self.spares));
        }
    }
}
