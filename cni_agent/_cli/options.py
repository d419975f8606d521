"""Turns the declared settings into click options, and flags and variables into values."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from cni_agent._base.errors import UsageError, quote
from cni_agent._base.values import split_list
from cni_agent._cli import kinds
from cni_agent._cli.settings import SPECS, Group, Settings, Spec, Via

_Command = TypeVar("_Command", bound=Callable[..., Any])


def with_settings(*shown: Group | str) -> Callable[[_Command], _Command]:
    """Accept every flag of `run`, so one set of arguments fits all commands. Help lists the groups or names given."""

    def decorate(command: _Command) -> _Command:
        for spec in reversed(SPECS):
            if Via.FLAG in spec.via:
                command = _option(spec, shown)(command)
        return command

    return decorate


def _option(spec: Spec, shown: Collection[Group | str]) -> Callable[[_Command], _Command]:
    is_switch = spec.kind is kinds.BOOL
    default = f"  [default: {spec.default}]" if spec.default and spec.default != "false" else ""
    return click.option(
        spec.flag,
        spec.name,
        multiple=spec.repeatable,
        metavar="[BOOL]" if is_switch else spec.kind.metavar,
        help=spec.help + default,
        hidden=spec.group not in shown and spec.name not in shown,
        **({"is_flag": False, "flag_value": "true"} if is_switch else {}),  # type: ignore[arg-type]
    )


def resolve(flags: Mapping[str, Any], local_dir: Path | None = None) -> Settings:
    """Flag, else variable, else default. `local_dir` moves the default paths under one directory."""
    defaults = _local_defaults(local_dir) if local_dir else {}
    values, given = {}, set()
    for spec in SPECS:
        # With --local, a developer's own KUBECONFIG must not bring in a cluster.
        reads_env = Via.ENV in spec.via and not (local_dir and spec.name == "kubeconfig")
        if (texts := flags.get(spec.name)) not in (None, ()):
            values[spec.name] = _parse(spec, spec.flag, texts)
        elif reads_env and (text := _variable(spec)) is not None:
            values[spec.name] = _parse(spec, spec.variable, split_list(text) or ("",) if spec.repeatable else text)
        else:
            default = defaults.get(spec.name, spec.default)
            texts = (default,) if spec.repeatable else default
            values[spec.name] = None if default is None else _parse(spec, spec.flag, texts)
            continue
        given.add(spec.name)
    return Settings(local=local_dir is not None, given=frozenset(given), **values)


def _variable(spec: Spec) -> str | None:
    """Kubernetes sets MONITORING_PORT to a URL if the namespace has a Service named `monitoring`; that is not ours."""
    text = os.environ.get(spec.variable)
    is_service_link = spec.name.endswith("_port") and (text or "").startswith(("tcp://", "udp://", "sctp://"))
    return None if is_service_link else text


def _local_defaults(directory: Path) -> dict[str, str]:
    paths = {
        "mounted_cni_net_dir": "net.d",
        "cni_bin_dir": "bin",
        "cni_agent_run_dir": "run",
        "ztunnel_uds_address": "run/ztunnel.sock",
    }
    return {"health_address": "127.0.0.1", **{name: str(directory / path) for name, path in paths.items()}}


def _parse(spec: Spec, origin: str, texts: Any) -> Any:
    if not isinstance(texts, str):
        return tuple(dict.fromkeys(_parse(spec, origin, text) for text in texts))
    try:
        return spec.kind.parse(texts)
    except ValueError as error:
        raise UsageError(f"{origin}: {quote(texts)} is not valid: {error}") from None
