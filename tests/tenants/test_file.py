import json

import pytest

from radixmesh.errors import StartupError
from radixmesh.services.gateway.tenants import Tenant
from radixmesh.services.gateway.tenants_file import read_tenants

FILE = """\
# Who may call
Café Zoë:
  keys: [sk-one, 0123]
  weight: 2.5
  tokens_per_minute: 60000
no:
  keys: sk-two
  max_requests: 4
  admin: true
"""
CAFE = Tenant("Café Zoë", 2.5, tokens_per_minute=60000)
TENANTS = {"sk-one": CAFE, "0123": CAFE, "sk-two": Tenant("no", max_requests=4, admin=True)}
AS_JSON = {
    "Café Zoë": {"keys": ["sk-one", "0123"], "weight": 2.5, "tokens_per_minute": 60000.0},
    "no": {"key": "sk-two", "max_requests": "4", "admin": True, "weight": None},
}


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode(),
        FILE.replace("\n", " \r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.replace("  ", "\t").replace(": ", ":\xa0").encode(),
        FILE.replace("keys", "API-Keys").replace("true", "Yes").replace("60000", "60,000").encode(),
        FILE.replace("2.5", "25E-1").replace("60000", "6e+4").encode(),
        json.dumps(AS_JSON, indent="\t").encode(),
    ],
)
def test_it_is_read_as_people_save_it(data, tmp_path):
    (path := tmp_path / "tenants").write_bytes(data)
    assert read_tenants(path) == TENANTS


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("# nobody yet", "has no tenant"),
        ("{}", "has no tenant"),
        ("SECRET", "line 1: expected a tenant's name"),
        ("SECRET: acme", "line 1: expected a tenant's name"),
        ("SECRET: {weight: 2}", "line 1: this tenant needs `keys`"),
        ("a: {keys: []}", "line 1: this tenant needs `keys`"),
        ("a:\n  SECRET: 1", "line 2: a tenant's fields are"),
        ("a:\n  keys: [SECRET", "line 2: this is not valid YAML"),
        ("a:\n  keys: *SECRET", "line 2: this is not valid YAML"),
        ("a:\n  keys: SECRET, other", "line 2: a key must be"),
        ("a:\n  keys: SECRET,other", "line 2: a key must be"),
        ("a:\n  keys: “SECRET”", "line 2: a key must be"),
        ("a:\n  keys: ${SECRET}", "line 2: a key must be"),
        ("a:\n  keys: [null]", "line 2: a key must be"),
        ("a: {keys: SECRET}\nb: {keys: SECRET}", "line 2: another tenant has this key"),
        ("a: {keys: SECRET}\na: {keys: other}", "line 2: this tenant was named before"),
        ("a: {keys: SECRET, Key: other}", "`keys` was given before"),
        ("a: {keys: SECRET, weight: 0}", "`weight` must be from"),
        ("a: {keys: SECRET, weight: '1,5'}", "`weight` must be from"),
        ("a: {keys: SECRET, max_requests: 1.000}", "`max_requests` must be a whole number"),
        ("a: {keys: SECRET, tokens_per_minute: 0}", "must be a whole number above 0"),
        ("a: {keys: SECRET, admin: maybe}", "true or false"),
        ("[" * 5000, "not valid YAML"),
        ("#" * (2 << 20), "at most"),
    ],
    ids=lambda text: text[:40],
)
def test_a_fault_is_named_and_no_key_is(text, complaint, tmp_path):
    (path := tmp_path / "tenants").write_text(text)
    with pytest.raises(StartupError) as caught:
        read_tenants(path)
    assert complaint in str(caught.value)
    assert "SECRET" not in str(caught.value).removeprefix(str(path))
