"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from more_itertools import always_iterable

from dpkfc.allocator import collect_seldom
from dpkfc.errors import UsageError
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid
from dpkfc.experiment.config.help import HYDRA_HELP, all_keys, help_text
from dpkfc.experiment.config.hydra_keys import search_folder
from dpkfc.experiment.config.overrides import parse
from dpkfc.experiment.config.printing import INFO, config_text, info_lines
from dpkfc.tasks.dispatch import dispatch
from dpkfc.terminal import reporting_errors
from dpkfc.version import __version__


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, from these arguments or from the process's own."""
    if arguments is None:
        collect_seldom()
    with reporting_errors():
        _run(sys.argv[1:] if arguments is None else arguments)


def _run(arguments: Sequence[str]) -> None:
    flags = _flags(arguments)
    if flags.version or flags.hydra_help:
        print(HYDRA_HELP if flags.hydra_help else f"dpkfc {__version__}")
        return
    composer = Composer(flags.config_dir, flags.config_name, flags.multirun, arguments)
    may_sweep = flags.multirun or flags.help or flags.help_all or bool(flags.cfg or flags.info)
    configs = [composer.config(point) for point in grid(composer, flags.overrides, may_sweep)]
    if flags.help_all:
        print(all_keys(composer.files, configs[0]))
    elif flags.help:
        print(help_text(composer.files, configs[0]))
    elif flags.info:
        print(*info_lines(composer.files, configs[0], flags.info), sep="\n")
    elif flags.cfg:
        print("---\n".join(config_text(x, flags.cfg, flags.package) for x in configs), end="")
    else:
        dispatch(configs, flags.multirun)


def _flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Read Hydra's flags, and those of its keys that stand for a flag."""
    parser = argparse.ArgumentParser("dpkfc", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    for names in (
        "-h --help",
        "--help-all",
        "-m --multirun",
        "-r --run",
        "--resolve",
        "--version",
        "--hydra-help",
        "-sc --shell-completion",
    ):
        parser.add_argument(*names.split(), action="store_true")
    for names in ("-cn --config-name", "-cp --config-path", "-p --package", "--experimental-rerun"):
        parser.add_argument(*names.split())
    parser.add_argument("-cd", "--config-dir", action="append", default=[])
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-i", "--info", nargs="?", const="all")
    flags = parser.parse_intermixed_args(arguments)
    if flags.info not in (None, *INFO):  # an override that follows the flag
        flags.overrides, flags.info = [flags.info, *flags.overrides], "all"
    if flags.shell_completion:
        raise UsageError("dpkfc has no shell completion. --help-all lists every group and key.")
    if flags.experimental_rerun:
        raise UsageError("to repeat a run, give its folder: dpkfc --config-path RUN_FOLDER")
    if flags.package and not flags.cfg:
        raise UsageError("--package chooses what --cfg prints. Add --cfg job.")
    if flags.config_path:
        flags.config_dir.insert(0, flags.config_path)
        flags.config_name = flags.config_name or "config"
    for argument in [*flags.overrides]:
        key, _, text = argument.lstrip("+").partition("=")
        if key == "hydra.mode" and text.upper() in ("RUN", "MULTIRUN"):
            flags.multirun |= text.upper() == "MULTIRUN"
        elif key == "hydra.searchpath":
            found = parse(key, text, is_text=False)[0]
            flags.config_dir += [search_folder(str(x)) for x in always_iterable(found)]
        else:
            continue
        flags.overrides.remove(argument)
    return flags
