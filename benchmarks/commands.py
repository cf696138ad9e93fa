"""Every command and its Python call, on a small and a large synthetic input, beside a peer.

python benchmarks/commands.py [--inputs DIR] [JOB ...]

Each runs in a new process, with its kernels already compiled. A command is charged all that a user waits for, and so
is its peer's script. A Python call is charged without imports, reading and saving, and so is the peer's. Speed is the
peer's time over floodfan's, and memory floodfan's over the peer's. The seed changes daily, which prevents tuning.

Generating the inputs takes minutes. With `--inputs`, they are kept in DIR, and a later run uses them again.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import date
from functools import partial
from importlib import import_module
from pathlib import Path

AREA = "--area 800"
JOBS = {  # the command, and its peer: one of peers.py, or how many times another command would have to run
    "check": (f"check gauges.csv {AREA}", "pandas"),
    "check_equivalent": (f"check gauges.csv {AREA}", "the same tests in pandas"),
    "simulate": (f"simulate hourly.csv {AREA} --parameters sets.csv --out flows.csv", "scalar loop"),
    "fit": (f"fit six_hourly.csv {AREA} --out refitted", "spotpy and LightGBM"),
    "forecast": ("forecast ../scheme hourly.csv --out now", "LightGBM"),
    "hindcast": ("hindcast ../scheme hourly.csv --leads 3h,12h,24h --out replayed.csv", "LightGBM"),
    "floods": ("floods ../scheme hourly.csv --out floods", "scalar loop"),
    "rules": ("rules lake.csv --lead 3d --classes 3.2,3.5 --out rules", "LightGBM"),
    "export": ("export issued --to issued.xml --zone +08:00", "pandas"),
    "archive": ("archive cycles.db --out grades.csv", "pandas"),
    "archive_equivalent": ("archive cycles.db --out grades.csv", "the same grades in pandas"),
    "fews": ("fews run.xml", "`forecast`"),
    "route": ("route reservoir.toml inflow.csv --level 118 --release free --out routed", "scalar loop"),
    "critical_rainfall": ("critical-rainfall ../scheme --out critical", None),
    "document": ("document ../scheme --out scheme.docx --overwrite", None),
    "system_forecast": ("forecast ../river_schemes river/system.toml --out river_now", "`forecast` for each"),
    "batch_fit": ("batch fit fits.csv --out all_fitted", "`fit` for each"),
    "batch_forecast": ("batch forecast forecasts.csv --pages 2 --out all_issued", "`forecast` for each"),
}
BASELINE_COMMANDS = {  # the other command, and the manifest whose rows count its runs
    "fews": ("forecast ../scheme latest.csv --out one", None),
    "batch_fit": (f"fit short.csv {AREA} --out one_fit", "fits.csv"),
    "batch_forecast": ("forecast ../scheme latest.csv --out one", "forecasts.csv"),
    "system_forecast": ("forecast ../scheme latest.csv --out one", "river/stations.csv"),
}
SCHEME_ONLY_JOBS = "critical_rainfall", "document"  # they read no input that has a size
MAX_REPEATED_DURATION_S = 4


def time_job_in_process(module, job, repeat_count):
    """Print the shortest time of the work alone. This runs in the new process."""
    prepared = getattr(import_module(module), f"prepare_{job}")()
    run_job, save_result = prepared if module == "peers" else (prepared, None)
    durations_s = []
    while len(durations_s) < int(repeat_count) and min(durations_s, default=0) < MAX_REPEATED_DURATION_S:
        result = None  # frees the previous result, which would add to the peak memory
        start_s = time.perf_counter()
        result = run_job()
        durations_s.append(time.perf_counter() - start_s)
    if save_result:
        save_result(result)
    print(f"\n{min(durations_s)}")


def measure_script(arguments, directory, *, repeat=True, environment=None):
    """Return the fastest of three runs of Python with `arguments`, or the only run of a long one."""
    from measurement import measure_process  # not loaded in the processes that are measured

    measure_run = partial(measure_process, [sys.executable, *arguments], cwd=directory, env=environment)
    first_run = measure_run()
    if repeat and first_run.elapsed_s < MAX_REPEATED_DURATION_S:
        return min(first_run, measure_run(), measure_run())
    return first_run


def measure_command(command_line, directory, **options):
    return measure_script(["-m", "floodfan", *command_line.split()], directory, **options)


def measure_call(module, job, directory):
    measurement = measure_script([Path(__file__).resolve(), "--in-process", module, job, 3], directory, repeat=False)
    return measurement._replace(elapsed_s=float(measurement.output.split()[-1]))


def measure_peer(job, directory):
    """Return the measurements of the peer's whole script, and of its work alone."""
    if job in BASELINE_COMMANDS:
        command_line, manifest = BASELINE_COMMANDS[job]
        single_run = measure_command(command_line, directory)
        run_count = len((directory / manifest).read_bytes().splitlines()) - 1 if manifest else 1
        all_runs = single_run._replace(elapsed_s=run_count * single_run.elapsed_s)
        return all_runs, all_runs
    script = measure_script([Path(__file__).resolve(), "--in-process", "peers", job, 1], directory)
    work_s = float(script.output.split()[-1])
    if work_s < MAX_REPEATED_DURATION_S:
        return script, measure_call("peers", job, directory)
    return script, script._replace(elapsed_s=work_s)


def format_cells(own, peer):
    if peer is None:
        return f"{own.elapsed_s:.3g} | | {own.peak_mb:,.0f} |"
    speed = peer.elapsed_s / own.elapsed_s
    memory = own.peak_mb / peer.peak_mb
    return f"{own.elapsed_s:.3g} | {speed:.{2 if speed < 0.2 else 1}f}x | {own.peak_mb:,.0f} | {memory:.1f}x"


def compare_job(job, directory):
    command_line, peer_name = JOBS[job]
    peer_script, peer_work = measure_peer(job, directory) if peer_name else (None, None)
    call_cells = " | | | " if job == "fews" else format_cells(measure_call("python_calls", job, directory), peer_work)
    is_batch = job.startswith("batch")  # a second batch would find its work done
    if is_batch:
        shutil.rmtree(directory / command_line.split()[-1], ignore_errors=True)
    command_cells = format_cells(measure_command(command_line, directory, repeat=not is_batch), peer_script)
    return f"| `{job.replace('_', ' ')}` | {directory.name} | {peer_name or ''} | {command_cells} | {call_cells} |"


def print_startup_times(directory):
    help_s = measure_command("--help", directory).elapsed_s
    python_s = measure_script(["-c", ""], directory).elapsed_s
    print(f"\n`--help` takes {help_s:.2f} s, and Python alone {python_s:.2f} s.")
    for command_line in (JOBS["forecast"][0], JOBS["rules"][0], "demo"):
        shutil.rmtree(directory / "floodfan-demo", ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            cold_s = measure_command(command_line, directory, repeat=False, environment=environment).elapsed_s
            warm_s = measure_command(command_line, directory, repeat=False, environment=environment).elapsed_s
        print(f"`{command_line.split()[0]}` takes {cold_s:.1f} s the first time, and then {warm_s:.1f} s.")
    print(f"`demo` writes its first bulletin after {time_first_bulletin():.1f} s the first time.")


def time_first_bulletin():
    """Return the seconds until `demo` has written a bulletin, with no compiled kernel."""
    with tempfile.TemporaryDirectory() as name:
        environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(name, "cache"))}
        command = [sys.executable, "-m", "floodfan", "demo", "--out", name]
        start_s = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as demo:
            while not Path(name, "forecast", "bulletin.html").exists():
                if demo.poll() is not None:
                    raise RuntimeError(f"demo exited with code {demo.returncode}, and wrote no bulletin")
                time.sleep(0.05)
            elapsed_s = time.perf_counter() - start_s
            demo.kill()
    return elapsed_s


def prepare_inputs(root):
    """Generate the inputs in `root`, unless an earlier run has completed them. Return their seed."""
    from inputs import write_inputs

    seed_path = root / "seed.txt"
    if not seed_path.exists():
        seed = date.today().toordinal()
        write_inputs(root, seed)
        seed_path.write_text(str(seed), "utf-8")
    return int(seed_path.read_text("utf-8"))


def main(jobs, input_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(input_directory or temporary_directory).resolve()
        seed = prepare_inputs(root)
        columns = (f"{interface}, s | Speed | MB | Memory" for interface in ("Command", "Python"))
        print(f"Seed {seed}.\n\n| Job | Input | Peer | {' | '.join(columns)} |")
        print("|---|---|---|" + "--:|" * 8)
        for job in filter(JOBS.__contains__, jobs):
            for size in ("small",) if job in SCHEME_ONLY_JOBS else ("small", "large"):
                print(compare_job(job, root / size), flush=True)
        if "first" in jobs:
            print_startup_times(root / "small")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-process"]:
        time_job_in_process(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
        parser.add_argument("jobs", nargs="*", choices=[*JOBS, "first"], metavar="JOB")
        parser.add_argument("--inputs", metavar="DIR")
        arguments = parser.parse_args()
        main(arguments.jobs or [*JOBS, "first"], arguments.inputs)
