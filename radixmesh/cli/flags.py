"""Flags from the fields of Settings, and back, with every value checked."""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from radixmesh import lora_paths
from radixmesh.cli import parallel, security, sglang, sources
from radixmesh.errors import CommandError
from radixmesh.rules import ADDRESS, API_KEY, NAME, NUMBERS, Rule, whole
from radixmesh.settings import CA_VARIABLE, SECRETS, Flag, Service, Settings


def _is_text(text: str) -> bool:
    """Joiners are not printable, but Persian and emoji are written with them."""
    return bool(text.strip()) and text.replace("\u200c", "").replace("\u200d", "").isprintable()


_DEFAULT_RULES: dict[type, Rule] = {
    int: whole(1, 2**31 - 1),
    float: Rule("a number above 0", lambda value: 0 < value < float("inf")),
    str: Rule("printable text", _is_text),
}
_NEEDS = {
    "max_lora_rank": "enable_lora",
    "max_device_loras": "enable_lora",
    "max_loaded_loras": "enable_lora",
    "ssl_certfile": "ssl_keyfile",
    "ssl_keyfile": "ssl_certfile",
    "ssl_keyfile_password": "ssl_keyfile",
    "redis_password": "redis_url",
    "link_tls": "link_secret",
    "otlp_traces_endpoint": "enable_trace",
    "debug_tensor_dump_layers": "debug_tensor_dump_output_folder",
    "debug_tensor_dump_input_file": "debug_tensor_dump_output_folder",
}


def checked(kind: type, rule: Rule | None = None) -> Callable[[str], Any]:
    """An argparse type that says what it wanted when it refuses a value."""
    rule = rule or _DEFAULT_RULES[kind]

    def convert(text: str) -> Any:
        try:
            if rule.holds(value := kind(text)):
                return value
        except ValueError:
            pass
        shown = "" if rule.secret or "@" in text else f", not {text!r}"
        raise argparse.ArgumentTypeError(f"must be {rule.wanted}{shown}")

    return convert


def _is_url(text: str) -> bool:
    parts = urlsplit(text)
    plain = not (parts.query or parts.fragment or parts.username or parts.port == 0)
    return parts.scheme in ("http", "https") and bool(parts.hostname) and plain


def add_url(parser: argparse.ArgumentParser) -> None:
    default = f"http://{Settings.host}:{Settings.port}"
    parser.add_argument(
        "--url",
        "--base-url",
        type=checked(str, Rule(f"a URL such as {default}", _is_url)),
        default=default,
        help=f"the server's HTTP address (default: {default})",
    )
    parser.add_argument(
        "--api-key",
        type=checked(str, API_KEY),
        default=os.environ.get("RADIXMESH_API_KEY", "").strip() or None,
        metavar="KEY",
        help="sent as a bearer token (default: $RADIXMESH_API_KEY, or its _FILE)",
    )
    parser.add_argument(
        "--ca-certs",
        type=checked(str),
        default=None,
        metavar="FILE",
        help=f"the private authority of an https:// server (default: ${CA_VARIABLE})",
    )


def read_client(arguments: argparse.Namespace) -> None:
    """Complete what `add_url` added."""
    if not arguments.api_key and os.environ.get("RADIXMESH_API_KEY_FILE"):
        key = Flag("", (), rule=API_KEY, variable="RADIXMESH_API_KEY")
        arguments.api_key = security.from_environment(key, os.environ)
    if path := vars(arguments).pop("ca_certs"):
        if urlsplit(arguments.url).scheme != "https":
            raise CommandError("--ca-certs needs a --url that begins with https://")
        os.environ[CA_VARIABLE] = path


def flags_of(service: Service | None) -> Iterator[tuple[Field[Any], Flag]]:
    """The settings that a service reads; with None, those of `serve`, which picks the addresses."""
    for field in fields(Settings):
        flag: Flag = field.metadata["flag"]
        if (service in flag.services) if service else (flag.rule not in (ADDRESS, NAME)):
            yield field, flag


def spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_settings(parser: argparse.ArgumentParser, service: Service | None) -> None:
    own = list(flags_of(service))
    if any(field.name == "model_path" for field, _ in own):
        help = "hub name, folder or URL"
        parser.add_argument("model", nargs="?", type=checked(str), metavar="MODEL", help=help)
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML with flags, which those here override"
    )
    _add_flags(parser, own)


def is_switch(flag: str) -> bool:
    """Whether `serve` knows it, as ours or as SGLang's, and it is no flag of one value."""
    _add_flags(parser := argparse.ArgumentParser(), flags_of(None))
    action = parser._option_string_actions.get(flag)
    return action is not None and action.nargs is not None


def add_some(parser: argparse.ArgumentParser, *names: str) -> None:
    _add_flags(parser, (each for each in flags_of(None) if each[0].name in names))


def _add_flags(parser: argparse.ArgumentParser, flags: Iterable[tuple[Field[Any], Flag]]) -> None:
    for field, flag in flags:
        options: dict[str, Any]
        if field.type is bool:
            options = {"action": "store_true"}
        elif get_origin(field.type) is Literal:
            options = {"choices": get_args(field.type), "type": _choice}
        else:
            kind: Any = (get_args(field.type) or [field.type])[0]
            options = {
                "type": checked(kind, flag.rule),
                "metavar": "TEXT" if kind is str else "N",
            }
        if flag.rule is NUMBERS:
            options |= {"nargs": "+", "action": _Join, "metavar": "N"}
        if field.name == "lora_paths":
            options = {"nargs": "+", "action": _Adapters, "metavar": "NAME=PATH"}
        shown = "" if field.default in (None, "") or field.type is bool else field.default
        help = flag.help if shown == "" else f"{flag.help} (default: {shown})"
        parser.add_argument(
            spell(field.name),
            *flag.aliases,
            default=argparse.SUPPRESS,
            help=help.replace("%", "%%"),
            **options,
        )
    sglang.add_foreign_flags(parser)


class _Join(argparse.Action):
    def __call__(self, _: Any, found: argparse.Namespace, values: Any, flag: Any = None) -> None:
        setattr(found, self.dest, ",".join(values))


class _Adapters(argparse.Action):
    """If the flag is given again, it adds to those before."""

    def __call__(self, _: Any, found: argparse.Namespace, values: Any, flag: Any = None) -> None:
        try:
            entries = lora_paths.parse(getattr(found, self.dest, "[]"), *values)
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(found, self.dest, lora_paths.write(entries))


def _choice(text: str) -> str:
    return sglang.SPELLINGS.get(text.lower(), text.lower())


def _read_config(path: Path, service: Service | None) -> dict[str, object]:
    """One file can serve all five services, so each passes over the others' flags."""
    from radixmesh.cli.config import FileParser

    parser = FileParser(path.expanduser())
    every = ((field, field.metadata["flag"]) for field in fields(Settings))
    _add_flags(parser, every if service else flags_of(None))
    return parser.read()


def read_settings(arguments: argparse.Namespace, service: Service | None) -> Settings:
    given = vars(arguments)
    if arguments.config:
        saved = _read_config(arguments.config, service)
        if given.get("model"):
            saved.pop("model_path", None)
        given = saved | given
    values = {field.name: given.get(field.name, field.default) for field, _ in flags_of(service)}
    if "model_path" in values:
        names = {values["model_path"], arguments.model} - {"", None}
        if not names:
            raise CommandError("name a model: a folder, or a hub name such as Qwen/Qwen3-0.6B")
        if len(names) > 1:
            raise CommandError("MODEL and --model-path name different models")
        values["model_path"] = names.pop()
    for name in values.keys() & SECRETS.keys():
        values[name] = values[name] or security.from_environment(SECRETS[name], os.environ)
    if values.get("lora_paths") or values.get("enable_lora_experts"):
        values["enable_lora"] = True
    settings = sources.read(parallel.read(Settings(**values)), service)
    if settings.port == settings.grpc_port:
        raise CommandError(f"--port and --grpc-port are both {settings.port}: they must differ")
    if settings.redis_url and settings.store_path:
        raise CommandError("--redis-url and --store-path each name a store: give only one")
    if settings.mm_disable_urls and settings.mm_allowed_networks:
        raise CommandError("--mm-allowed-networks has no use with --mm-disable-urls")
    if settings.disable_cuda_graph and settings.cuda_graph_max_bs:
        raise CommandError("--cuda-graph-max-bs has no use with --disable-cuda-graph")
    has_pairs = service or settings.prefill_replicas or settings.redis_url
    for name in "disaggregation_min_tokens", "disaggregation_timeout":
        if getattr(settings, name) != getattr(Settings, name) and not has_pairs:
            raise CommandError(f"{spell(name)} needs --prefill-replicas, or roles through Redis")
    for name, needed in _NEEDS.items():
        if getattr(settings, name) != getattr(Settings, name) and not values[needed]:
            raise CommandError(f"{spell(name)} needs {spell(needed)}")
    security.check(settings, service)
    return settings


def write_settings(settings: Settings, service: Service) -> list[str]:
    """The flags that give `radixmesh run SERVICE` these settings, but for the secrets."""
    values = ((field, getattr(settings, field.name)) for field, _ in flags_of(service))
    return [
        spell(field.name) if value is True else f"{spell(field.name)}={value}"
        for field, value in values
        if value != field.default and field.name not in SECRETS
    ]
