"""Decides which config files must change. Install, dry run and uninstall all carry out one of these plans."""

import enum
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cni_agent._base.errors import Problem
from cni_agent._install import edit, netconf
from cni_agent._install.jsontext import InvalidConfig, OpaqueConfig
from cni_agent._install.netconf import LIST_SUFFIX, Config, Json

DEFAULT_OWNED_NAME = "02-istio-cni.conflist"
DEFAULT_STANDALONE_NAME = "YYY-istio-cni.conf"
_COPY_SUFFIX = ".chained" + LIST_SUFFIX
_MAX_NAMES_SHOWN = 10


class Mode(enum.StrEnum):
    CHAINED = "chained"
    OWNED = "owned"
    STANDALONE = "standalone"


@dataclass(frozen=True, slots=True)
class Goal:
    """What the operator asked for."""

    entry: Json
    mode: Mode = Mode.CHAINED
    conf_name: str = ""
    owned_name: str = DEFAULT_OWNED_NAME
    file_mode: int = 0o600

    @property
    def plugin_type(self) -> str:
        return str(self.entry["type"])


@dataclass(frozen=True, slots=True)
class ConfigFile:
    """One name in the config directory that a runtime would consider."""

    name: str
    real_path: str
    """Where its links lead. Two names with the same one are one file."""
    data: bytes | None
    mode: int
    content: Config | InvalidConfig

    @property
    def config(self) -> Config | None:
        return self.content if isinstance(self.content, Config) else None


@dataclass(frozen=True, slots=True)
class Change:
    """Replace `before` with `after` under a name. None stands for no file."""

    name: str
    before: bytes | None
    after: bytes | None
    cause: str
    mode: int | None = None
    """None keeps the mode and owner of the file that is there."""


@dataclass(slots=True)
class Plan:
    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    target: str | None = None
    """The file that holds our entry once the changes are made."""
    primary: ConfigFile | None = None


def plan_install(files: Sequence[ConfigFile], goal: Goal) -> Plan:
    """`files` is in the runtimes' order."""
    ours = _our_files(files, goal)
    foreign = [file for file in files if file.name not in ours]
    plan = Plan()
    if goal.mode is Mode.STANDALONE:
        _plan_own_file(plan, files, ours, goal, goal.conf_name or DEFAULT_STANDALONE_NAME)
    else:
        _plan_chain(plan, files, ours, goal)
    target = next((file for file in files if file.name == plan.target), None)
    if plan.target is not None:
        strays = [file for file in files if target is None or file.real_path != target.real_path]
        plan.changes += _removals(strays, ours, goal, "stray_entry")
        plan.problems += _order_problems(foreign, plan.target, goal)
    else:
        plan.changes += _orphan_removals(ours, foreign)
    plan.problems += _invalid_file_problems(foreign, plan.target, goal)
    return plan


def plan_uninstall(files: Sequence[ConfigFile], goal: Goal) -> Plan:
    ours = _our_files(files, goal)
    plan = Plan(changes=list(_removals(files, ours, goal, "uninstall")))
    for file in files:
        may_hold_entry = file.data is None or f'"{goal.plugin_type}"'.encode() in file.data
        if isinstance(file.content, InvalidConfig) and file.name not in ours and may_hold_entry:
            fix = f'It was left as it is; take any "{goal.plugin_type}" entry out of it by hand.'
            plan.problems.append(Problem("InvalidConfig", file.content.located(file.name), fix, file.data is not None))
    return plan


def holds_entry(files: Sequence[ConfigFile], goal: Goal) -> bool:
    return any(file.config and goal.plugin_type in file.config.chain for file in files)


def _copy_name(source: str) -> str:
    return source.rpartition(".")[0] + _COPY_SUFFIX


def _source_of(file: ConfigFile) -> str | None:
    return edit.source_of(file.name, file.config) if file.config else None


def _our_files(files: Sequence[ConfigFile], goal: Goal) -> dict[str, ConfigFile]:
    """The files that we may rewrite whole or delete."""
    copy_names = {_copy_name(file.name) for file in files if not file.name.endswith(LIST_SUFFIX)}

    def is_ours(file: ConfigFile) -> bool:
        if file.data is None:
            return False
        if file.name == DEFAULT_OWNED_NAME or _source_of(file):
            return True
        if file.config is None:  # A damaged copy sorts first, and would take the node's network away.
            return file.name in copy_names or (file.name == goal.owned_name and edit.MARK_KEY.encode() in file.data)
        if set(file.config.chain) == {goal.plugin_type}:
            return True
        # Upstream does not mark its owned file. Under a name of the operator's choice, it must be a copy to count.
        return file.name == goal.owned_name and any(
            other.config and [*other.config.chain, goal.plugin_type] == file.config.chain for other in files
        )

    return {file.name: file for file in files if is_ours(file)}


def _plan_chain(plan: Plan, files: Sequence[ConfigFile], ours: dict[str, ConfigFile], goal: Goal) -> None:
    foreign = [file for file in files if file.name not in ours]
    candidates = _named(foreign, goal.conf_name) if goal.conf_name else foreign
    for file in candidates:
        if file.config is not None:
            plan.primary = file
            if goal.mode is Mode.OWNED:
                _plan_own_file(plan, files, ours, goal, goal.owned_name)
            elif file.config.is_list:
                _plan_in_place(plan, file, goal)
            else:
                _plan_own_file(plan, files, ours, goal, _copy_name(file.name))
            return
        if copy := next((own for own in ours.values() if _source_of(own) == file.name), None):
            _plan_in_place(plan, copy, goal)
            return
    plan.problems.append(_no_primary(foreign, goal, exists=bool(candidates)))


def _named(files: Sequence[ConfigFile], name: str) -> list[ConfigFile]:
    """The file of that name, or else its twin with the other extension."""
    twin = name.removesuffix("list") if name.endswith(LIST_SUFFIX) else name + "list"
    return [file for file in files if file.name == name] or [file for file in files if file.name == twin]


def _no_primary(foreign: Sequence[ConfigFile], goal: Goal, *, exists: bool) -> Problem:
    if goal.conf_name and not exists:
        names = [file.name for file in foreign]
        shown = ", ".join(names[:_MAX_NAMES_SHOWN]) + (", ..." if len(names) > _MAX_NAMES_SHOWN else "")
        return Problem(
            "NamedConfigMissing",
            f"Waiting for {goal.conf_name}; the config directory holds {shown or 'no CNI config'}",
            "Correct --cni-conf-name (cniConfFileName in the chart), or unset it to follow the runtime's choice.",
        )
    return Problem(
        "NoPrimaryConfig",
        "Waiting for a valid config from the primary CNI",
        "Check that the primary CNI runs on this node, and that --mounted-cni-net-dir (cniConfDir in the chart) "
        "is the directory it writes to.",
    )


def _plan_in_place(plan: Plan, file: ConfigFile, goal: Goal) -> None:
    assert file.config is not None
    chain = file.config.chain
    if goal.plugin_type not in chain:
        cause = "entry_missing"
    elif chain.count(goal.plugin_type) > 1:
        cause = "entry_duplicated"
    elif chain[-1] != goal.plugin_type:
        cause = "entry_not_last"
    elif json.dumps(file.config.plugins[-1], sort_keys=True) != json.dumps(goal.entry, sort_keys=True):
        cause = "entry_outdated"
    else:
        plan.target = file.name
        return
    if set(chain) == {goal.plugin_type}:  # a copy of ours that lost the primary's plugins
        plan.problems.append(_no_primary([], goal, exists=True))
        return
    _adopt(plan, Change(file.name, file.data, edit.with_entry_last(file.config, goal.entry), cause))


def _plan_own_file(plan: Plan, files: Sequence[ConfigFile], ours: dict[str, ConfigFile], goal: Goal, name: str) -> None:
    present = next((file for file in files if file.name == name), None)
    if present is not None and name not in ours:
        setting = "--istio-owned-cni-config-filename" if goal.mode is Mode.OWNED else "--cni-conf-name"
        message = f"Cannot write {name}: a file that is not ours has that name"
        plan.problems.append(Problem("NameTaken", message, f"Remove that file, or choose another with {setting}."))
        return
    if plan.primary is not None and plan.primary.config is not None:
        wanted = edit.chained_copy(name, plan.primary.name, plan.primary.config, goal.entry)
    else:
        wanted = edit.standalone(goal.entry, as_list=name.endswith(LIST_SUFFIX))
    if present is None:
        _adopt(plan, Change(name, None, wanted, "own_file_missing", goal.file_mode))
    elif (present.data, present.mode) != (wanted, goal.file_mode):
        _adopt(plan, Change(name, present.data, wanted, "own_file_outdated", goal.file_mode))
    else:
        plan.target = name


def _adopt(plan: Plan, change: Change) -> None:
    """Take the change that places our entry, unless its result would be unfit to load."""
    assert change.after is not None
    try:
        netconf.parse_named(change.name, change.after)
    except InvalidConfig as error:
        message = f"With our entry, {change.name} would be invalid: {error}"
        plan.problems.append(Problem("CannotChain", message, "Make the primary's config smaller or flatter."))
    else:
        plan.changes.append(change)
        plan.target = change.name


def _removals(files: Sequence[ConfigFile], ours: dict[str, ConfigFile], goal: Goal, cause: str) -> Iterator[Change]:
    edited = set()
    for file in files:
        if file.name in ours:
            yield Change(file.name, file.data, None, cause)
        elif file.config and goal.plugin_type in file.config.chain and file.real_path not in edited:
            edited.add(file.real_path)
            yield Change(file.name, file.data, edit.without_entry(file.config, goal.plugin_type), cause)


def _orphan_removals(ours: dict[str, ConfigFile], foreign: Sequence[ConfigFile]) -> Iterator[Change]:
    """With nowhere to put the entry, only copies whose source is gone are removed."""
    names = [file.name for file in foreign]
    for file in ours.values():
        source = _source_of(file)
        if source not in names if source else (file.name == DEFAULT_OWNED_NAME and not names):
            yield Change(file.name, file.data, None, "source_gone")


def _sorts_before(name: str, other: str) -> bool:
    return name.encode(errors="surrogateescape") < other.encode(errors="surrogateescape")


def _order_problems(foreign: Sequence[ConfigFile], target: str, goal: Goal) -> Iterator[Problem]:
    first = next((file.name for file in foreign if file.config), None)
    if first is None or not _sorts_before(first, target):
        return
    message = f"The runtime picks {first}, which sorts before {target}"
    if goal.mode is Mode.OWNED:
        fix = "Set --istio-owned-cni-config-filename to a name that sorts first."
        yield Problem("OwnedConfigNotFirst", message, fix)
    else:
        fix = "Pods are captured only if something such as Multus calls our config. Otherwise chain that file."
        yield Problem("RuntimePicksAnother", message, fix, blocking=False)


def _invalid_file_problems(foreign: Sequence[ConfigFile], target: str | None, goal: Goal) -> Iterator[Problem]:
    follows_runtime = goal.mode is not Mode.STANDALONE and not goal.conf_name
    for file in foreign:
        if not isinstance(file.content, InvalidConfig):
            continue
        message = file.content.located(file.name)
        is_ahead = target is None or _sorts_before(file.name, target)
        if is_ahead and isinstance(file.content, OpaqueConfig):
            fix = "The runtime may load it without our entry. Replace it with a plain, readable file, or remove it."
            yield Problem("UnreadableConfig", message, fix, blocking=follows_runtime)
        else:
            effect = "containerd starts no pod while an invalid file sorts first. " if is_ahead else ""
            yield Problem("InvalidConfig", message, f"{effect}Correct or remove the file.", blocking=target is None)
