//! Where NVIDIA's libraries are installed.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static PYTHON_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Has NVIDIA's packages in these folders, those of the Python that Frit runs in, tried first. Only one call counts.
pub fn set_python_path(folders: Vec<PathBuf>) {
    PYTHON_PATH.get_or_init(|| folders);
}

/// The newest major version of CUDA that suits both a driver and a compute capability. CUDA 13 starts at Turing.
pub fn newest_toolkit(driver_major: i32, architecture: i32) -> i32 {
    if architecture < 75 { 12 } else { driver_major }
}

/// The path that an environment variable holds, unless it is empty.
pub fn chosen(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The files to try for a library with one of these `names`: in `chosen` alone, a file or a folder, if there is one.
pub fn paths(chosen: Option<&Path>, names: &[&str], folders: impl FnOnce() -> Vec<PathBuf>) -> Vec<PathBuf> {
    let folders = match chosen {
        Some(path) if path.is_dir() => vec![path.to_owned()],
        Some(path) => return vec![path.to_owned()],
        None => folders(),
    };
    folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name))).collect()
}

/// Those of the CUDA toolkit, and of the packages of the active Python environment.
pub fn usual_folders() -> Vec<PathBuf> {
    let variables = |names: [&str; 2]| names.map(chosen).into_iter().flatten();
    let children = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    // An environment may be active only in that its programs come first.
    let on_path = listed("PATH").into_iter().filter_map(|programs| Some(programs.parent()?.to_owned()));
    let on_path = on_path.filter(|root| root.join("pyvenv.cfg").exists());
    let imported = PYTHON_PATH.get().into_iter().flatten().filter(|folder| folder.is_absolute());
    let mut roots: Vec<_> = imported.flat_map(|folder| children(folder.join("nvidia"))).collect();
    roots.extend(variables(["CUDA_PATH", "CUDA_HOME"]).chain(["/usr/local/cuda".into()]));
    for environment in variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).chain(on_path) {
        for library in children(environment.join("lib")).chain([environment.join("Lib")]) {
            roots.extend(children(library.join("site-packages").join("nvidia")));
        }
        roots.push(environment);
    }
    let below: &[&str] = if cfg!(windows) { &["bin", "bin/x64", "bin/x86_64"] } else { &["lib64", "lib"] };
    let folders = roots.iter().flat_map(|root| below.iter().map(|folder| root.join(folder)));
    folders.filter(|folder| folder.is_dir()).collect()
}

/// Those that the system's loader is likely to search, for finding a library without loading it.
pub fn system_folders() -> Vec<PathBuf> {
    if cfg!(windows) {
        return listed("PATH");
    }
    let usual = [format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH), "/usr/lib64".to_owned()];
    listed("LD_LIBRARY_PATH").into_iter().chain(usual.map(PathBuf::from)).collect()
}

/// The absolute paths in a variable. Others would load code from wherever the process happens to run.
fn listed(variable: &str) -> Vec<PathBuf> {
    let list = std::env::var_os(variable).unwrap_or_default();
    std::env::split_paths(&list).filter(|path| path.is_absolute()).collect()
}
