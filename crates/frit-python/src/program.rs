//! A compiled model that any number of Python threads may run at once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use frit::{Device, Outputs, Session, SessionPool};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::arrays::{self, Dense};
use crate::call::{Flag, released};
use crate::errors::Raise;
use crate::fork;

struct Pool {
    /// Each call that is under way holds a clone.
    sessions: Arc<SessionPool>,
    /// The [`fork::count`] of the process that made the last such clone.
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
            pool: Mutex::new(Pool { sessions: Arc::new(SessionPool::new(program)), forks: fork::count() }),
            #[cfg(feature = "gpu")]
            spares: Default::default(),
        }
    }

    fn pool(&self, _: Python<'_>) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The sessions. A forked child shares its parent's, unless the fork cut off a call, which may have held a lock of theirs.
    fn sessions(&self, py: Python<'_>) -> PyResult<Arc<SessionPool>> {
        fork::claim(self.device).raise()?;
        let inherited =
            Some(self.pool(py)).filter(|pool| pool.forks != fork::count() && Arc::strong_count(&pool.sessions) > 1);
        if let Some(old) = inherited.map(|pool| pool.sessions.program().clone()) {
            let program = released(py, None, || old.model().compile(old.device(), old.profile().clone()))?.raise()?;
            self.pool(py).sessions = Arc::new(SessionPool::new(program));
        }
        let mut pool = self.pool(py);
        pool.forks = fork::count();
        Ok(Arc::clone(&pool.sessions))
    }

    /// Does `work` in a session that no other thread has, without the GIL.
    fn in_session<T: Send>(
        &self,
        py: Python<'_>,
        stop: Option<&Flag>,
        work: impl FnOnce(&mut Session) -> frit::Result<T> + Send,
    ) -> PyResult<T> {
        let sessions = self.sessions(py)?;
        released(py, stop, || sessions.with_session(work))?.raise()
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
        self.pool(py).sessions.program().profile().threads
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
        let sessions = self.sessions(py)?;
        py.detach(|| sessions.release_memory());
        #[cfg(feature = "gpu")]
        self.spares.clear();
        Ok(())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if fork::is_lost(self.device) {
            let pool = self.pool.get_mut().unwrap_or_else(PoisonError::into_inner);
            std::mem::forget(Arc::clone(&pool.sessions));
            #[cfg(feature = "gpu")]
            std::mem::forget(std::mem::take(&mut self.spares));
        }
    }
}
