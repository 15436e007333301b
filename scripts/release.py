"""Build the packages for people who have no Rust: wheels, the `frit` command and libonnxruntime. It publishes nothing.

On Linux it builds for x86-64 and aarch64, with Zig as the linker: wheels and libraries that need only glibc 2.17, and
a static command that needs nothing. On macOS and Windows it builds for the machine that it runs on.

It installs its own tools. Rust comes from conda-forge where there is micromamba, and otherwise from rustup.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
ARCHITECTURES = ["x86_64", "aarch64"]
PRODUCTS = ["wheel", "command", "library"]
GLIBC = "2.17"
IS_LINUX, IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"


def manifest(folder: str) -> dict[str, Any]:
    return tomllib.loads((ROOT / folder / "Cargo.toml").read_text())


WORKSPACE = manifest(".")["workspace"]["package"]


def run(program: str, *words: object, **environment: str) -> None:
    command = [shutil.which(program) or program, *map(str, words)]
    print("==", program, *command[1:], flush=True)
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | environment)


def put_on_path(folder: Path) -> None:
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def install_tools(folder: Path) -> None:
    if not folder.exists():
        venv.create(folder, with_pip=True)
    put_on_path(folder / ("Scripts" if IS_WINDOWS else "bin"))
    run("python", "-m", "pip", "install", "--quiet", "--no-compile", "-r", "scripts/requirements-release.txt")


def install_rust(folder: Path) -> bool:
    """Installs the oldest Rust that Frit supports. Says whether that has a standard library for musl."""
    version = WORKSPACE["rust-version"]
    if IS_LINUX and shutil.which("micromamba"):
        packages = ["rust", "rust-src", *(f"rust-std-{name}-unknown-linux-gnu" for name in ARCHITECTURES)]
        if not (folder / "bin/cargo").exists():
            pinned = [f"{package}={version}" for package in packages]
            run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, "--channel", "conda-forge", *pinned)
        put_on_path(folder / "bin")
        return False
    targets = [f"--target={name}-unknown-linux-{libc}" for name in ARCHITECTURES for libc in ("gnu", "musl")]
    run("rustup", "toolchain", "install", version, "--profile", "minimal", *(targets if IS_LINUX else []))
    os.environ["RUSTUP_TOOLCHAIN"] = version
    return True


class Build:
    """The packages for one architecture."""

    def __init__(self, architecture: str, profile: str, out: Path, has_musl: bool) -> None:
        self.architecture, self.profile, self.out, self.has_musl = architecture, profile, out, has_musl
        self.flags = ["--locked", "--profile", profile]

    def wheel(self) -> None:
        cross = ["--zig", "--compatibility", "manylinux2014", "--target", self.triple("gnu")] if IS_LINUX else []
        run("maturin", "build", *self.flags, "--out", self.out, *cross)

    def command(self) -> None:
        flags, environment = ["--package", "frit-cli", "--bin", "frit"], {}
        if IS_LINUX:
            # A static program can't load a GPU's driver.
            features = set(manifest("crates/frit-cli")["features"]["default"]) - {"cuda", "wgpu"}
            flags += ["--no-default-features", "--features", ",".join(sorted(features))]
            if not self.has_musl:
                # Cargo builds the standard library, and Zig brings musl.
                flags += ["-Zbuild-std", "--", "-Clink-self-contained=no"]
                environment = {"RUSTC_BOOTSTRAP": "1"}
        name = "frit.exe" if IS_WINDOWS else "frit"
        self.archive("frit", {name: self.cargo("musl", *flags, **environment) / name})

    def library(self) -> None:
        built = self.cargo("gnu", "--package", "frit-ort")
        if IS_WINDOWS:
            files = {"onnxruntime.dll": built / "onnxruntime.dll", "onnxruntime.lib": built / "onnxruntime.dll.lib"}
        else:
            # A linker looks for the first name, and a program that was linked with ONNX Runtime for the second.
            names = ["so", "so.1"] if IS_LINUX else ["dylib", "1.dylib"]
            files = {f"libonnxruntime.{name}": built / f"libonnxruntime.{names[0]}" for name in names}
        self.archive("frit-ort", files)

    def triple(self, libc: str) -> str:
        return f"{self.architecture}-unknown-linux-{libc}"

    def cargo(self, libc: str, *flags: str, **environment: str) -> Path:
        """Builds, and gives the folder of the results."""
        target = Path(os.environ["CARGO_TARGET_DIR"])
        if IS_LINUX:
            versioned = self.triple(libc) + (f".{GLIBC}" if libc == "gnu" else "")
            run("cargo-zigbuild", "rustc", *self.flags, "--target", versioned, *flags, **environment)
            target /= self.triple(libc)
        else:
            run("cargo", "rustc", *self.flags, *flags, **environment)
        return target / ("debug" if self.profile == "dev" else self.profile)

    def archive(self, product: str, files: dict[str, Path]) -> None:
        name = f"{product}-{WORKSPACE['version']}-{platform.system().lower()}-{self.architecture}"
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, name)
            folder.mkdir()
            first_names: dict[Path, str] = {}
            for file, source in (files | {path.name: path for path in ROOT.glob("LICENSE-*")}).items():
                if first_names.setdefault(source, file) == file:
                    shutil.copy(source, folder / file)
                else:
                    (folder / file).symlink_to(first_names[source])
            print(shutil.make_archive(str(self.out / name), "zip" if IS_WINDOWS else "gztar", scratch, name))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.release", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="where the packages go")
    parser.add_argument("--work", type=Path, default=ROOT / ".cache/release", help="where tools and builds are kept")
    parser.add_argument("--profile", default="release", help="Cargo's; dev is enough to try the script")
    parser.add_argument("--product", action="append", choices=PRODUCTS, help="by default, all")
    parser.add_argument("--architecture", action="append", choices=ARCHITECTURES, help="on Linux; by default, both")
    arguments = parser.parse_args()
    if arguments.architecture and not IS_LINUX:
        parser.error("only Linux builds for other architectures")
    # maturin would pack a module that the tests have left there.
    if stale := [*ROOT.glob("python/frit/_native*.so"), *ROOT.glob("python/frit/_native*.pyd")]:
        parser.error(f"the checkout is not clean: delete {stale[0]}")

    out, work = arguments.out.resolve(), arguments.work.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.environ["CARGO_TARGET_DIR"] = str(work / "target")
    install_tools(work / "tools")
    has_musl = install_rust(work / "rust")
    for architecture in arguments.architecture or (ARCHITECTURES if IS_LINUX else [platform.machine().lower()]):
        for product in arguments.product or PRODUCTS:
            getattr(Build(architecture, arguments.profile, out, has_musl), product)()


if __name__ == "__main__":
    main()
