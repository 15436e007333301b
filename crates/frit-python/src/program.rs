//! A compiled model that any number of Python threads may run at once.

use std::sync::{Mutex, MutexGuard, PoisonError};

use frit::{Device, ErrorKind, Outputs, Session};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::arrays::{self, Dense};
use crate::call::{Flag, released};
use crate::errors::Raise;
use crate::fork;

/// One session for each run that has been under way at the same time.
struct Pool {
    program: frit::Program,
    /// The most recently used last.
    idle: Vec<Session>,
    busy: usize,
    /// The [`fork::count`] of the process whose runs are counted in `busy`.
    forks: usize,
}

#[pyclass(frozen, module = "frit._native")]
pub struct Program {
    device: Device,
    /// Locked only under the GIL and around no Python code, so that no fork finds it locked.
    pool: Mutex<Pool>,
    #[cfg(feature = "gpu")]
    spares: crate::gpu::Spares,
}

impl Program {
    pub fn new(program: frit::Program) -> Self {
        Self {
            device: program.device(),
            pool: Mutex::new(Pool { program, idle: Vec::new(), busy: 0, forks: fork::count() }),
            #[cfg(feature = "gpu")]
            spares: Default::default(),
        }
    }

    fn pool(&self, _: Python<'_>) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A child shares its parent's weights, unless the fork cut off a run, which may have held a lock of theirs.
    fn recover_from_fork(&self, py: Python<'_>) -> PyResult<()> {
        let inherited = Some(self.pool(py)).filter(|pool| pool.busy > 0 && pool.forks != fork::count());
        if let Some(old) = inherited.map(|pool| pool.program.clone()) {
            let program = released(py, None, || old.model().compile(old.device(), old.profile().clone()))?.raise()?;
            let fresh = Pool { program, idle: Vec::new(), busy: 0, forks: fork::count() };
            std::mem::forget(std::mem::replace(&mut *self.pool(py), fresh));
        }
        Ok(())
    }

    /// Does `work` in a session that no other thread has, without the GIL.
    fn in_session<T: Send>(
        &self,
        py: Python<'_>,
        stop: Option<&Flag>,
        work: impl FnOnce(&mut Session) -> frit::Result<T> + Send,
    ) -> PyResult<T> {
        fork::claim(self.device).raise()?;
        self.recover_from_fork(py)?;
        let mut pool = self.pool(py);
        (pool.busy, pool.forks) = (pool.busy + 1, fork::count());
        let mut session = pool.idle.pop().unwrap_or_else(|| pool.program.session());
        drop(pool);

        let outcome = released(py, stop, || work(&mut session));
        let mut pool = self.pool(py);
        pool.busy = pool.busy.saturating_sub(1);
        if !matches!(&outcome, Ok(Err(error)) if error.kind() == ErrorKind::Internal) {
            pool.idle.push(session);
        }
        drop(pool);
        outcome?.raise()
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

    fn threads(&self, py: Python<'_>) -> Option<usize> {
        self.pool(py).program.profile().threads
    }

    /// Every output, or `None` without running unless `feed` is a `dict` of arrays that can be read in place.
    fn run_dense<'py>(
        &self,
        feed: &Bound<'py, PyAny>,
        stop: Option<&Flag>,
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
        into_arrays(py, self.in_session(py, stop, |session| session.run(&inputs))?).map(Some)
    }

    /// Every output, from copies of inputs that are row-major arrays, lists of them, or pairs of a map's keys and values.
    fn run<'py>(&self, feed: &Bound<'py, PyDict>, stop: Option<&Flag>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut inputs = Vec::with_capacity(feed.len());
        for (name, value) in feed {
            inputs.push((name.extract::<String>()?, crate::objects::to_data(&value)?));
        }
        into_arrays(feed.py(), self.in_session(feed.py(), stop, |session| session.run(&inputs))?)
    }

    /// Every output, left on the GPU that the inputs are on.
    #[cfg(feature = "gpu")]
    fn run_on_device(
        &self,
        py: Python<'_>,
        feed: Vec<(String, Py<crate::gpu::DeviceArray>)>,
        stop: Option<&Flag>,
    ) -> PyResult<Vec<crate::gpu::DeviceArray>> {
        let inputs: Vec<_> = feed.iter().map(|(name, array)| (name.as_str(), array.get())).collect();
        self.in_session(py, stop, |session| self.spares.run(session, &inputs))
    }

    /// Frees the memory of the sessions that are not running.
    fn release_memory(&self, py: Python<'_>) -> PyResult<()> {
        fork::claim(self.device).raise()?;
        let idle = std::mem::take(&mut self.pool(py).idle);
        py.detach(|| drop(idle));
        #[cfg(feature = "gpu")]
        self.spares.clear();
        Ok(())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if fork::is_lost(self.device) {
            let pool = self.pool.get_mut().unwrap_or_else(PoisonError::into_inner);
            std::mem::forget((pool.program.clone(), std::mem::take(&mut pool.idle)));
            #[cfg(feature = "gpu")]
            std::mem::forget(std::mem::take(&mut self.spares));
        }
    }
}
