"""The package as it was at another commit."""

import compileall
import subprocess
import tempfile
from pathlib import Path

from benchmarks.remote import ROOT


def source_of(commit):
    """Return the folder to import that commit's rollick from. It is kept, so its kernels compile once."""
    found = subprocess.run(
        ["git", "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if found.returncode:
        raise LookupError(
            f"This clone has no commit {commit!r}. If it is shallow, run: git fetch --unshallow"
        )
    full_name = found.stdout.strip()
    source = ROOT / "benchmarks" / "out" / "commits" / full_name
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", full_name, "src"], cwd=ROOT)
        with tempfile.TemporaryDirectory(dir=source.parent) as draft:
            subprocess.run(["tar", "-x", "-C", draft], input=archive, check=True)
            Path(draft, "src").rename(source)
        compileall.compile_dir(source, quiet=1)
    return source
