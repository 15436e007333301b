"""Compare the public Rust API with its snapshots in tests/api.

usage: python -m scripts.checks.api DOCS [--update]

DOCS is the folder that `cargo doc --workspace --all-features --no-deps` writes. Its pages are the one complete account
of a crate that stable Rust gives: macros are expanded, re-exports are followed, and `Send` and `Sync` are worked out.
"""

import difflib
import html
import re
import sys
from pathlib import Path

CRATES = ["frit", "frit-sam3", "frit-text"]
SNAPSHOTS = Path(__file__).resolve().parents[2] / "tests" / "api"
# Each other crate that shows in a signature is a promise to stay on its major version.
ALLOWED = {"core", "alloc", "std", "half", "frit", "frit_sam3", "frit_text"}
# The few types of the internal crates that `frit` gives as its own.
REEXPORTED = {("frit_ir", name) for name in ("DType", "Element", "Error", "ErrorKind", "Pairing", "Result")}
REEXPORTED |= {("frit_compiler", "Precision"), ("frit_formats", "Metadata")}
# The other automatic traits come and go with the toolchain.
AUTOMATIC = re.compile(r"\b(Send|Sync) for ")

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<section ([^>]*)>(?:(?!</section>).)*?<h([34]) class="code-header">(.*?)</h\2>', re.DOTALL)


def text(markup: str) -> str:
    """One line of code, without the controls that rustdoc puts in it."""
    markup = re.sub(r'<summary.*?</summary>|<a href="#" class="tooltip".*?</a>', "", markup, flags=re.DOTALL)
    line = " ".join(
        html.unescape(re.sub(r"<[^>]+>", "", markup.replace("<div", " <div").replace("</div>", " "))).split()
    )
    return re.sub(r",? \)", ")", line.replace("( ", "(")).replace(", }", " }").rstrip(",")


def foreign_crates(markup: str) -> set[str]:
    named = re.findall(r'title="(?:struct|enum|trait|type|union) (\w+)::(?:\w+::)*(\w+)"', markup)
    return {crate for crate, name in named if crate not in ALLOWED and (crate, name) not in REEXPORTED}


def describe(page: Path, name: str) -> tuple[list[str], set[str]]:
    """The lines about one item, and the crates that it must not mention but does."""
    source = page.read_text(encoding="utf-8")
    source = source.split('id="blanket-implementations"')[0]
    own, _, automatic = source.partition('id="synthetic-implementations"')
    declaration = DECLARATION.findall(own)[0]
    lines, leaks, block = set(), foreign_crates(declaration), ""
    for attributes, level, markup in HEADER.findall(own):
        if level == "3":
            block = text(markup)
        # A trait settles its methods' signatures, and those of the standard traits vary with the toolchain.
        if level == "3" and " for " in block and "StructuralPartialEq" not in block:
            lines.add(block)
        elif level == "4" and block and ("trait-impl" not in attributes or "associatedtype" in attributes):
            lines.add(f"{block}: {text(markup)}" if " for " in block else text(markup))
        else:
            continue
        leaks |= foreign_crates(markup)
    lines |= {text(markup) for _, _, markup in HEADER.findall(automatic) if AUTOMATIC.search(text(markup))}
    members = [f"    {line}" for line in sorted(lines, key=lambda line: (line.startswith("impl"), line))]
    return [f"{name}: {text(declaration)}", *members], leaks


def snapshot(folder: Path) -> str:
    items = re.findall(r'<li><a href="([^"]+)">(.*?)</a></li>', (folder / "all.html").read_text(encoding="utf-8"))
    lines = []
    for name, link in sorted((text(name), link) for link, name in items if not link.startswith("#")):
        described, leaks = describe(folder / link, f"{folder.name}::{name}")
        if leaks:
            sys.exit(f"{folder.name}::{name} shows types of {', '.join(sorted(leaks))}: wrap them")
        if re.search(r": pub (enum|struct .*[{(] ?pub )", described[0]) and "private fields" not in described[0]:
            sys.exit(f"{folder.name}::{name} could never grow: make it #[non_exhaustive]")
        lines += described
    return "\n".join(lines) + "\n"


def main(docs: Path, update: bool) -> None:
    changes: list[str] = []
    for crate in CRATES:
        file, now = SNAPSHOTS / f"{crate}.txt", snapshot(docs / crate.replace("-", "_"))
        if update:
            file.write_text(now, encoding="utf-8")
        released = file.read_text(encoding="utf-8")
        changes += difflib.unified_diff(released.splitlines(), now.splitlines(), file.name, "now", lineterm="")
    if changes:
        sys.exit("\n".join([*changes, "The public API has changed. If that is meant, run this with --update."]))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--update"]):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), update=len(sys.argv) == 3)
