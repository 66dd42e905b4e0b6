"""Parse the command line and hand over. Commands import what they need only once chosen."""

import argparse
import sys
from typing import NoReturn

from radixmesh import __version__
from radixmesh.cli import flags
from radixmesh.errors import CommandError
from radixmesh.settings import SERVICES


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"radixmesh: error: {message} (see `{self.prog} --help`)\n")


def build_parser() -> Parser:
    parser = Parser(prog="radixmesh", description="A language-model server.")
    parser.add_argument("--version", action="version", version=f"radixmesh {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="serve a model, with one process per service")
    flags.add_settings(serve, None)
    serve.set_defaults(handler=_serve, parser=serve)

    run = commands.add_parser("run", help="run one service alone")
    services = run.add_subparsers(dest="service", required=True)
    for service in SERVICES:
        alone = services.add_parser(service)
        flags.add_settings(alone, service)
        alone.add_argument("--supervised", help=argparse.SUPPRESS)
        alone.set_defaults(handler=_run, parser=alone)
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    from radixmesh.cli.supervisor import serve

    serve(flags.read_settings(arguments, None))


def _run(arguments: argparse.Namespace) -> None:
    from radixmesh.cli.service import run

    run(arguments.service, flags.read_settings(arguments, arguments.service), arguments.supervised)


def main() -> None:
    arguments, unknown = build_parser().parse_known_args()
    if unknown:
        arguments.parser.error(f"not supported: {' '.join(unknown)}")
    try:
        arguments.handler(arguments)
    except CommandError as error:
        sys.exit(f"radixmesh: error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)
