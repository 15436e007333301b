"""Run the manual's shell examples, and follow its links.

usage: python -m scripts.checks.manual FRIT [PAGE...]

A page's `sh` blocks run in order, in a scratch folder that has links to the checkout's files. The line
`<!-- not run: REASON -->` above a block leaves it out. `cargo test` runs the Rust examples, from the pages that a crate
includes in its documentation.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```(\w*)[^\n]*\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def prose(page: Path) -> str:
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or anchor and anchor not in anchors(target):
            broken.append(f"the link to {link} leads nowhere")
    return broken


def is_a_doctest(page: Path) -> bool:
    wanted = f'/{page.name}")]'
    return any(wanted in source.read_text(encoding="utf-8") for source in ROOT.glob("crates/*/src/lib.rs"))


def failed_examples(page: Path, frit: Path) -> list[str]:
    blocks = [(kind, code) for skip, kind, code in BLOCK.findall(page.read_text(encoding="utf-8")) if not skip]
    failures = []
    if any(kind == "rust" for kind, _ in blocks) and not is_a_doctest(page):
        failures.append("no crate includes it, so its Rust examples are not run")
    with tempfile.TemporaryDirectory() as folder:
        for entry in ROOT.iterdir():
            if not entry.name.startswith("."):
                Path(folder, entry.name).symlink_to(entry)
        # Cargo runs in the checkout itself, where it finds what is built already.
        cargo = f'cargo() {{ (cd {shlex.quote(str(ROOT))} && command cargo "$@"); }}\n'
        path = os.pathsep.join([str(frit.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
        for code in (code for kind, code in blocks if kind == "sh"):
            done = subprocess.run(
                [shutil.which("bash") or "bash", "-euo", "pipefail", "-c", cargo + code],
                cwd=folder,
                env=os.environ | {"PATH": path},
                capture_output=True,
                text=True,
                check=False,
            )
            if done.returncode:
                failures.append(f"this ended with status {done.returncode}:\n{code}{done.stderr[-2000:]}")
    return failures


def main(frit: str, *chosen: str) -> None:
    pages = [Path(page).resolve() for page in chosen] or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    index = (ROOT / "docs" / "README.md").read_text(encoding="utf-8")
    failed = False
    for page in pages:
        failures = broken_links(page) + failed_examples(page, Path(frit).resolve())
        if page.name != "README.md" and f"({page.name})" not in index:
            failures.append("the index does not list it")
        for failure in failures or ["ok"]:
            print(f"{page.relative_to(ROOT)}: {failure}", flush=True)
        failed |= bool(failures)
    sys.exit(int(failed))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
