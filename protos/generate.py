"""Generate the Python messages and stubs from the protos; with --check, only compare."""

import argparse
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

PROTOS = Path(__file__).resolve().parent
ROOT = PROTOS.parent


def generate(out: Path) -> dict[Path, str]:
    scripts = Path(sys.executable).parent
    sources = sorted(PROTOS.rglob("*.proto"))
    services = [source for source in sources if "\nservice " in source.read_text()]
    for outputs, inputs in (("python", "mypy"), sources), (("grpc_python", "mypy_grpc"), services):
        arguments = [
            f"-I{PROTOS}",
            f"-I{files('grpc_tools') / '_proto'}",
            f"--plugin=protoc-gen-{outputs[1]}={scripts / f'protoc-gen-{outputs[1]}'}",
            f"--{outputs[0]}_out={out}",
            f"--{outputs[1]}_out=quiet:{out}",
        ]
        if protoc.main(["protoc", *arguments, *map(str, inputs)]):
            sys.exit("protoc failed")
    return {path.relative_to(out): path.read_text() for path in out.rglob("*_pb2*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as out:
        wanted = generate(Path(out))
    present = {p.relative_to(ROOT): p.read_text() for p in ROOT.glob("radixmesh/**/*_pb2*.py")}
    present |= {p.relative_to(ROOT): p.read_text() for p in ROOT.glob("radixmesh/**/*_pb2*.pyi")}
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if check and stale:
        sys.exit(f"out of date, run `make protos`: {', '.join(map(str, stale))}")
    for path in stale:
        if path in wanted:
            (ROOT / path).write_text(wanted[path])
        else:
            (ROOT / path).unlink()


if __name__ == "__main__":
    main()
