"""Lists the benchmarks, or runs those that are named, each with the options after its name."""

import argparse
import ast
import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import math
import os
import pkgutil
import platform
import signal
import sys
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

import psutil

import benchmarks
from benchmarks._figures import Result, Skip, results, skip
from benchmarks._processes import local_mesh, offline

FORMAT_VERSION = 1
QUICK_SECONDS = 300
"""A quick benchmark that takes this long counts as hung."""
PACKAGES = {"raymesh", "ray", "torch", "numpy", "nixl", "lightgbm", "dask"}


def summaries():
    """Maps each benchmark's name to its first line. It imports none of them."""
    found = {}
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if not module.name.startswith("_"):
            source = Path(module.module_finder.find_spec(module.name).origin).read_text()
            found[module.name] = ast.get_docstring(ast.parse(source)).splitlines()[0]
    return found


def load(name):
    return importlib.import_module(f"benchmarks.{name}")


def takes_mesh(name):
    return "mesh" in inspect.signature(load(name).run).parameters


def converter(default, choices):
    """The function that turns an option's text into a value of its default's type."""
    if isinstance(default, tuple):
        convert_item = converter(default[0], choices)

        def comma_separated(text):
            return tuple(map(convert_item, text.split(",")))

        return comma_separated

    def value(text):
        converted = type(default)(text)
        if choices and converted not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} isn't one of {', '.join(choices)}")
        if default and not isinstance(default, str) and not 0 < converted < math.inf:
            raise argparse.ArgumentTypeError(f"{text} isn't a positive number")
        return converted

    return value


def parser_of(name, quick):
    module = load(name)
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for option, default in (module.run.__kwdefaults__ or {}).items():
        if isinstance(default, bool):
            kind = {"action": argparse.BooleanOptionalAction}
        else:
            kind = {"type": converter(default, getattr(module, "CHOICES", {}).get(option))}
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        flag = "--" + option.replace("_", "-")
        parser.add_argument(flag, default=default, help=f"default: {shown}", **kind)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    if quick and isinstance(module.QUICK, dict):
        parser.set_defaults(**module.QUICK)
    return parser


def requested(parser, words, quick):
    """Each benchmark that the words name, with its options and no figures yet."""
    wanted = []
    while words:
        name, *words = words
        if name not in summaries():
            parser.error(f"{name!r} isn't a benchmark. There are: {', '.join(summaries())}")
        options = vars(parser_of(name, quick).parse_args(words))
        words = options.pop("rest")
        wanted.append(Result(name, options))
    return wanted


def left_out(module, options):
    """The choices and the flags that a benchmark's quick options have turned off."""
    for option, value in module.QUICK.items():
        if options[option] != value:
            continue
        if value is False:
            yield option
        for choice in getattr(module, "CHOICES", {}).get(option, ()):
            if choice not in value:
                yield choice


class Runner(ExitStack):
    """Runs benchmarks one after another. Quick ones on one node share a mesh, which it keeps."""

    def __init__(self, quick):
        super().__init__()
        self.quick = quick
        self.shared_mesh = None

    def run(self, result):
        print(result.name, flush=True)
        results.append(result)
        began = time.perf_counter()
        if self.quick:
            signal.signal(signal.SIGALRM, self._give_up)
            signal.setitimer(signal.ITIMER_REAL, QUICK_SECONDS, QUICK_SECONDS)
        try:
            self._call(load(result.name), result)
        except Skip as reason:
            result.status = "skipped"
            result.reason = str(reason)
        except Exception as error:
            traceback.print_exc()
            result.status = "failed"
            result.reason = f"{type(error).__name__}: {error}"
            self._stop_sharing()  # The benchmark may have left groups or queued values behind.
        finally:
            if self.quick:
                signal.setitimer(signal.ITIMER_REAL, 0)
        result.seconds = time.perf_counter() - began
        because = f": {result.reason}" if result.reason else ""
        print(f"  {result.status} after {result.seconds:.1f} s{because}", flush=True)

    def _call(self, module, result):
        hosts = result.options.get("hosts", False)
        if self.quick and isinstance(module.QUICK, str):
            raise Skip(module.QUICK)
        if self.quick:
            for part in left_out(module, result.options):
                skip(part, "it takes too long for a quick run")
        if self.quick and takes_mesh(result.name) and not hosts:
            self.shared_mesh = self.shared_mesh or self.enter_context(local_mesh())
            module.run(self.shared_mesh, **result.options)
        elif takes_mesh(result.name):
            self._stop_sharing()
            with local_mesh(hosts=hosts, **getattr(module, "NODE_OPTIONS", {})) as mesh:
                module.run(mesh, **result.options)
        else:
            self._stop_sharing()
            module.run(**result.options)
        if not result.figures:
            raise RuntimeError("the benchmark reported no figure")

    def _stop_sharing(self):
        """A process can use only one Ray at a time."""
        self.shared_mesh = None
        self.close()

    def _give_up(self, *_):
        raise RuntimeError(f"the benchmark is still running after {QUICK_SECONDS} s")


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    installed = importlib.metadata.distributions()
    return {
        "system": platform.platform(),
        "processor": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "packages": {each.name: each.version for each in installed if each.name in PACKAGES},
        "uvloop": os.environ["RAY_USE_UVLOOP"] != "0",
    }


def write_json(parser, path, quick):
    entries = [dataclasses.asdict(result) for result in results]
    run = {"version": FORMAT_VERSION, "quick": quick, "machine": machine(), "benchmarks": entries}
    try:
        path.write_text(json.dumps(run, indent=2) + "\n")
    except OSError as error:
        parser.error(f"--json needs a file that can be written: {error}")


def main():
    parser = argparse.ArgumentParser(
        usage="python -m benchmarks [--quick] [--json FILE] [NAME [OPTION ...]] ...",
        description=__doc__,
        epilog="`python -m benchmarks NAME --help` gives a benchmark's method and options.",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--quick", action="store_true", help="use tiny sizes; with no name, run all"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    given, words = parser.parse_known_args()
    if words[:1] in (["-h"], ["--help"]) or not (words or given.quick or given.json):
        parser.print_help()
        print("\nbenchmarks:")
        for name, summary in summaries().items():
            print(f"  {name:<23}{summary}")
        return 0
    if not (words or given.quick):
        parser.error("--json needs the name of a benchmark, or --quick")

    with offline(), Runner(given.quick) as runner:
        # Those that can share a mesh come first, so that it starts only once.
        words = words or sorted(summaries(), key=takes_mesh, reverse=True)
        wanted = requested(parser, words, given.quick)
        if given.json:
            write_json(parser, given.json, given.quick)  # A bad path fails before the work.
        for result in wanted:
            runner.run(result)
            if given.json:
                write_json(parser, given.json, given.quick)
    for status in ("passed", "skipped", "failed"):
        names = [result.name for result in results if result.status == status]
        if names:
            print(f"{len(names)} {status}: {', '.join(names)}")
    return int(any(result.status == "failed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
