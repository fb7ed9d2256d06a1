"""Help pages for people who do not read Python."""

import re
from typing import Any

from typer.core import TyperCommand

_PLAIN_TYPES = {"int": "N", "float": "NUMBER", "path": "PATH"}


class PlainCommand(TyperCommand):
    """Leaves out the Python types, such as <list[str]>, that typer prints beside each parameter."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            rows = [
                (re.sub(r" <([\w\[\] ]+)>(\.\.\.)?$", _plain_type if kind == "option" else "", record[0]), record[1])
                for parameter in self.get_params(ctx)
                if parameter.param_type_name == kind and (record := parameter.get_help_record(ctx))
            ]
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)


def _plain_type(match: re.Match[str]) -> str:
    return " " + _PLAIN_TYPES.get(match[1], "TEXT")
