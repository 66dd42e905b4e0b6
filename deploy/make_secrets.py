"""Make the Compose stack's secrets at its first start: `make_secrets.py SECRETS KEYS`.

All services mount the first folder, and only the gateway the second. A file that exists is kept.
"""

import secrets
import sys
from pathlib import Path


def write(path: Path, text: str, mode: int) -> None:
    """Whole or not at all, since a later start would keep half a secret."""
    draft = path.with_name(f"{path.name}.new")
    draft.touch(0o600)
    draft.write_text(text)
    draft.chmod(mode)
    draft.replace(path)


def secret(path: Path, mode: int = 0o600) -> str:
    if not (path.exists() and path.stat().st_size):
        write(path, f"{secrets.token_hex(32)}\n", mode)
        print(f"made {path}")
    return path.read_text().strip()


if __name__ == "__main__":
    shared, keys = map(Path, sys.argv[1:])
    secret(keys / "admin")
    secret(shared / "link")
    # Redis runs as another user.
    password = secret(shared / "redis", 0o644)
    write(shared / "redis.conf", f"requirepass {password}\n", 0o644)
